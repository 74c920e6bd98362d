import numpy as np
import onnxruntime
import pytest

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from tests.harness import assert_same, check_with_the_cpu, launches, session_on
from tests.models import Sample, dtypes, random
from tests.ops.experts.cases import (
    GPT_OSS,
    biases_of,
    expected_of,
    feeds_of,
    model_of,
    sizes_of,
    tolerances_of,
)

FULL = pytest.mark.full


def case(tokens, hidden, inner, dtype="float16", *, experts=7, has_fc3=False, without=(), **attributes):
    attributes, sizes = {"k": 3} | attributes, sizes_of(hidden, inner, attributes, has_fc3)
    weights = {
        f"w{name}": (random((experts, n, k), seed=int(name)) / k**0.5).astype(dtype)
        for name, (n, k) in sizes.items()
    }
    biases = {name: bias for name, bias in biases_of(sizes, experts, dtype).items() if name not in without}
    return feeds_of(tokens, hidden, experts, dtype), weights | biases, attributes


def check_moe(check, feeds, constants, attributes, precision="fp32"):
    expected, model = (
        expected_of(feeds | constants, attributes),
        model_of("MoE", feeds, constants, **attributes),
    )
    tolerances = tolerances_of(expected, precision)
    check(model, feeds, [expected], precision=precision, **tolerances)
    assert_same(ep_cuda.InferenceSession(model, "cpu").run(None, feeds), [expected], **tolerances)


@pytest.mark.parametrize("tokens", [1, 16, *(pytest.param(n, marks=FULL) for n in (17, 70)), 150])
@pytest.mark.parametrize("dtype", dtypes(["float16", "bfloat16", "float32"], ["float16"]))
def test_each_dtype_and_tile(check, dtype, tokens):
    check_moe(check, *case(tokens, 136, 88, dtype, **GPT_OSS))


@FULL
@pytest.mark.parametrize("tokens", [16, 17, 70, 150])
def test_tf32(check, tokens):
    feeds, constants, attributes = case(tokens, 132, 92, "float32", **GPT_OSS)
    assert "experts_mma" in "".join(launches(model_of("MoE", feeds, constants, **attributes), feeds))
    check_moe(check, feeds, constants, attributes, "tf32")


@pytest.mark.parametrize("tokens", [0, (2, 3), pytest.param(40, marks=FULL)], ids=str)
@pytest.mark.parametrize(("hidden", "inner"), [(37, 131), (1, 1)])
def test_sizes_off_the_vector_width(check, tokens, hidden, inner):
    check_moe(check, *case(tokens, hidden, inner, "float32", **GPT_OSS))


def test_the_second_projection_is_split_along_k(check):
    check_moe(check, *case(2, 24, 2056, experts=4))


LAYERS = [
    *({"activation_type": name} for name in ("identity", "relu", "relu2", "gelu", "silu")),
    *({"activation_type": name, "swiglu_fusion": n} for name in ("swiglu", "geglu") for n in (1, 2)),
    {"activation_type": "swiglu"},
    {"activation_type": "silu", "has_fc3": True, "without": ["b1"]},
    GPT_OSS | {"swiglu_fusion": 0, "has_fc3": True, "without": ["b2", "b3"]},
    GPT_OSS | {"swiglu_limit_after_activation": 1},
    {"k": 7},
    {"k": 40, "experts": 70, "normalize_routing_weights": 1},
]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("options", LAYERS, ids=lambda options: "-".join(map(str, options.values())))
def test_activations_gates_and_routing(check, options, dtype):
    check_moe(check, *case(3, 40, 72, dtype, **options))


def test_the_sparse_mixer_shares_only_among_near_ties(check):
    feeds, constants, attributes = case(4, 16, 8, k=2, use_sparse_mixer=1)
    feeds["logits"] = np.float16([[3, 2.97, 2.95, 2.92, 1, 0, -1]]) * np.float16([[1], [-1], [0], [0.1]])
    check_moe(check, feeds, constants, attributes)


@pytest.mark.parametrize(
    "options", [GPT_OSS, {"activation_type": "gelu"}, {"activation_type": "silu"}], ids=str
)
def test_against_onnxruntime(check, options):
    feeds, constants, attributes = case(5, 32, 48, "float32", **options)
    model = model_of("MoE", feeds, constants, **attributes)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    check_with_the_cpu(check, model, feeds, expected, **tolerances_of(expected[0]))


def test_half_precision_does_not_change_the_choice_of_experts(check):
    feeds, constants, attributes = case(3, 40, 72, "float32", **GPT_OSS)
    feeds["logits"] = 1 + random((3, 7)) / 2**14  # which are all 1 in float16
    model, expected = (
        model_of("MoE", feeds, constants, **attributes),
        expected_of(feeds | constants, attributes),
    )
    assert "experts_mma<__half" in "".join(launches(model, feeds, precision="fp16"))
    check(model, feeds, [expected], precision="fp16", **tolerances_of(expected, "tf32"))


def test_weights_that_are_fed_and_have_the_transposed_shape(check):
    """onnxruntime's first schema named the axes the other way round, for the same bytes."""
    feeds, constants, attributes = case(3, 40, 72)
    expected = expected_of(feeds | constants, attributes)
    feeds |= {name: x.reshape(x.mT.shape) if x.ndim == 3 else x for name, x in constants.items()}
    check(model_of("MoE", feeds, {}, **attributes), feeds, [expected], **tolerances_of(expected))


@pytest.mark.parametrize("tokens", [3, 150])
def test_a_nan_stays_with_its_token_and_its_expert(provider, tokens):
    feeds, constants, attributes = case(tokens, 40, 72, **GPT_OSS)
    feeds["logits"][:, 5] = -np.inf
    expected = expected_of(feeds | constants, attributes)
    constants["w1"][5] = constants["w2"][5] = feeds["x"][0, 0] = feeds["logits"][1] = expected[:2] = np.nan
    (found,) = ep_cuda.InferenceSession(model_of("MoE", feeds, constants, **attributes), provider).run(
        None, feeds
    )
    assert_same(found, expected, **tolerances_of(expected[2:]))


def test_few_tokens_take_three_launches_which_read_each_chosen_expert_once():
    feeds, constants, attributes = case(4, 256, 256, **GPT_OSS)
    feeds["logits"][:, 3:] = -99
    device = EmulatorDevice(profile=True)
    session = session_on(device, model_of("MoE", feeds, constants, **attributes))
    session.run(None, feeds)
    assert session.explain(feeds).to_dict()["host_syncs"] == 0
    kernels = [launch.kernel.partition("<")[0] for launch in device.profiles]
    assert kernels == ["choose_experts", "experts_mma", "experts_mma"]
    chosen = constants["w1"][:3].nbytes + constants["w2"][:3].nbytes
    # All else that is read comes to less than one more expert.
    assert chosen <= sum(launch.bytes_read for launch in device.profiles) < 4 / 3 * chosen


@pytest.mark.parametrize(
    ("shapes", "attributes", "words"),
    [
        ({"logits": (3, 6)}, {}, "router_probs has shape"),
        ({"x": (40,)}, {}, "not 2 or 3 axes"),
        ({"w1": (7, 71, 40)}, {}, "fc1_experts_weights has shape"),
        ({"w2": (7, 40, 0)}, {}, "no weights"),
        ({"b2": (7, 72)}, {}, "fc2_experts_bias has shape"),
        ({"b3": (7, 72)}, {}, "but no weights"),
        ({"w3": (7, 72, 40)}, GPT_OSS, "there are weights for fc3"),
        ({}, {"k": 8}, "there are 7 experts"),
        ({}, {"use_sparse_mixer": 1}, "needs k = 2"),
        ({}, {"activation_type": "tanh"}, "activation_type"),
    ],
)
def test_a_layer_that_does_not_fit_together(shapes, attributes, words):
    feeds, constants, given = case(3, 40, 72)
    feeds |= constants | {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}
    with pytest.raises(ep_cuda.Error, match=words):
        ep_cuda.InferenceSession(model_of("MoE", feeds, {}, **given | attributes), "emulator")


def sample(tokens, dtype, **limits):
    inputs = {"x": (tokens, 256), "r": (tokens, 4), "w1": (4, 512, 256), "w2": (4, 256, 256)}
    nodes = 'y = com.microsoft.MoE <k = 2, activation_type = "swiglu", swiglu_fusion = 1> (x, r, w1, "", w2)'
    return Sample(nodes, inputs, dtypes=(dtype,), **limits)


SAMPLES = [
    sample(2, "float16", conflicts=0.03),
    sample(128, "float16", sectors=1.01, wide=0.75, conflicts=0.01),
    sample(1, "float32"),
]
