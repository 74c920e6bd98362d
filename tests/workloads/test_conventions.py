"""Files whose exporters rely on onnxruntime's departures from the specification, against their frameworks."""

import io

import numpy as np
import pytest

import ep_cuda
from tests.harness import assert_same
from tests.models import f32, random

pytestmark = [pytest.mark.workload, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def assert_gives(provider, model, x, expected):
    for where in (provider, "cpu"):
        session = ep_cuda.InferenceSession(model, where)
        assert_same(session.run(None, {"x": x}), [np.asarray(expected)], atol=1e-5)


def assert_like_torch(provider, module, x, **options):
    import torch

    file, tensor = io.BytesIO(), torch.from_numpy(x)
    torch.onnx.export(module, (tensor,), file, input_names=["x"], dynamo=False, opset_version=17, **options)
    assert_gives(provider, file.getvalue(), x, module(tensor).numpy())


def test_onnxscripts_break(provider):
    from onnxscript import FLOAT, opset18, script

    @script(default_opset=opset18)
    def doubled(x):
        y = opset18.Identity(x)
        for _ in range(10):
            y = y + y
            is_large = y > 5.0
            if is_large:
                break
        return y

    model = doubled.to_model_proto(input_types=[FLOAT], output_types=[FLOAT])
    assert_gives(provider, model, f32(1), f32(8))


def test_a_scripted_unbind(provider):
    import torch

    class Rows(torch.nn.Module):
        def forward(self, x):
            rows = x.unbind(0)
            return rows[x.size(0) - 1] * 2

    assert_like_torch(provider, torch.jit.script(Rows()), random((3, 4)), dynamic_axes={"x": {0: "rows"}})


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("scale", [0.7, 1 / 3, 1.02])
def test_interpolation_by_a_scale_factor(provider, mode, scale):
    import torch

    assert_like_torch(provider, torch.nn.Upsample(scale_factor=scale, mode=mode), random((1, 2, 10, 20)))
