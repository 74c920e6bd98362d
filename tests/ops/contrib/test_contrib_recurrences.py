"""onnxruntime's linear attention and causal convolutions, against onnxruntime."""

import numpy as np
import pytest

from tests.harness import assert_same, check_with_the_cpu, launches
from tests.models import Sample, build, random
from tests.ops.contrib.references import gated_delta_net, varlen_causal_conv
from tests.ops.contrib.test_contrib_attention import CLOSE, arrays, i32, microsoft_node
from tests.ops.sequence_models import assert_refused, by_onnxruntime

ORDERS = {
    "CausalConvWithState": "x w bias past",
    "VarlenCausalConvWithState": "x w starts bias past",
    "LinearAttention": "q k v past decay beta",
    "GatedDeltaNet": "q k v starts decay beta past log_rates offsets",
}
RAW = {"gate_activation": "qwen", "beta_activation": "sigmoid", "qk_l2_norm": 1}


def node(op_type, feeds, **attributes):
    constants = ["w"] if "w" in feeds else []
    return microsoft_node(op_type, ORDERS[op_type], feeds, "y present", constants, **attributes)


def fed(feeds):
    return {name: x for name, x in feeds.items() if name != "w"}


def check_node(check, op_type, feeds, **attributes):
    model = node(op_type, feeds, **attributes)
    check_with_the_cpu(check, model, fed(feeds), by_onnxruntime(model, fed(feeds)), **CLOSE)


@pytest.mark.parametrize("tokens", [1, 2, 45])
@pytest.mark.parametrize("is_last", [0, 1])
def test_causal_conv(check, is_last, tokens):
    def laid_out(length):
        return (2, length, 13) if is_last else (2, 13, length)

    feeds = arrays(x=laid_out(tokens), w=(13, 1, 3), bias=(13,), past=laid_out(4))
    check_node(check, "CausalConvWithState", feeds, channels_last=is_last, dilation=2, activation="silu")


@pytest.mark.parametrize("taps", [1, 4])
def test_causal_conv_without_a_bias_or_a_past(check, taps):
    check_node(check, "CausalConvWithState", arrays(x=(2, 8, 2), w=(8, 1, taps)))


def test_transposes_around_a_causal_conv_cost_nothing():
    nodes = """t = Transpose<perm=[0, 2, 1]>(x) c, present = com.microsoft.CausalConvWithState(t, w, "", past)
        u = Transpose<perm=[0, 2, 1]>(c) y = MatMul(u, m)"""
    feeds = arrays(x=(1, 40, 64), past=(1, 64, 3))
    assert len(launches(build(nodes, feeds, "y present", arrays(w=(64, 1, 4), m=(64, 64))), feeds)) == 2


def packed_conv(starts):
    return arrays(x=(9, 13), w=(13, 1, 4), bias=(13,), past=(3, 13, 3)) | {"starts": i32(starts)}


@pytest.mark.parametrize(("query", "key", "states"), [(2, 2, 4), (4, 2, 2), (4, 2, 4), (2, 4, 4)])
def test_linear_attention(check, query, key, states):
    feeds = arrays(q=(2, 5, query * 8), k=(2, 5, key * 8), v=(2, 5, states * 6), past=(2, states, 8, 6))
    feeds |= {
        "k": feeds["k"] / 3,
        "decay": -abs(random((2, 5, states))),
        "beta": abs(random((2, 5, states))) / 2,
    }
    check_node(check, "LinearAttention", feeds, q_num_heads=query, kv_num_heads=states)


def test_linear_attention_without_a_past(check):
    feeds = arrays(q=(2, 3, 16), k=(2, 3, 16), v=(2, 3, 12), decay=(2, 3, 16))
    check_node(check, "LinearAttention", feeds, q_num_heads=2, kv_num_heads=2, update_rule="gated", scale=0.5)


def delta_net(*tokens):
    heads = {"q": (2, 19), "k": (2, 19), "v": (4, 6), "decay": (4,), "beta": (4,)}
    return arrays(
        **{name: tokens + shape for name, shape in heads.items()},
        past=(3, 4, 6, 19),
        log_rates=(4,),
        offsets=(4,),
    )


def changed(feeds, names, change):
    return feeds | {name: change(feeds[name]) for name in names}


def ready_gates():
    feeds = {name: x / 4 for name, x in delta_net(3, 4).items() if name in ("q", "k", "v", "beta")}
    return feeds | {"decay": -abs(random((3, 4, 4, 19)))}


REFERENCES = {"VarlenCausalConvWithState": varlen_causal_conv, "GatedDeltaNet": gated_delta_net}
NEWER_NODES = {
    "packed conv": ("VarlenCausalConvWithState", packed_conv([0, 1, 7, 9]), {"activation": "silu"}, CLOSE),
    "batch": ("GatedDeltaNet", delta_net(3, 4), RAW, CLOSE),
    "packed evenly": ("GatedDeltaNet", delta_net(6), RAW, CLOSE),
    "packed": ("GatedDeltaNet", delta_net(9) | {"starts": i32([0, 1, 7, 9])}, RAW, CLOSE),
    "tiny keys": (
        "GatedDeltaNet",
        changed(delta_net(3, 2), "qk", lambda x: x * np.float32(1e-5)),
        RAW,
        CLOSE,
    ),
    "ready gates": ("GatedDeltaNet", ready_gates(), {}, CLOSE),
    "halves with wider gates": (
        "GatedDeltaNet",
        changed(delta_net(3, 4), "qkv", np.float16),
        RAW,
        {"rtol": 2e-3, "atol": 1e-4},
    ),
}


@pytest.mark.parametrize("case", NEWER_NODES)
def test_packed_conv_and_gated_delta_net(check, case):
    op_type, feeds, attributes, tolerances = NEWER_NODES[case]
    expected = REFERENCES[op_type](feeds, **attributes)
    check_with_the_cpu(check, node(op_type, feeds, **attributes), fed(feeds), expected, **tolerances)


@pytest.mark.parametrize("case", NEWER_NODES)
def test_the_references_match_onnxruntime(case):
    op_type, feeds, attributes, tolerances = NEWER_NODES[case]
    expected = by_onnxruntime(node(op_type, feeds, **attributes), fed(feeds))
    assert_same(REFERENCES[op_type](feeds, **attributes), expected, **tolerances)


@pytest.mark.parametrize(
    "starts", [[1, 2, 7, 9], [0, 7, 1, 9], [0, 1, 7, 8], [0, -(2**31), 2**31 - 1, 9]], ids=str
)
def test_bad_starts(provider, starts):
    conv, delta = packed_conv(starts), delta_net(9) | {"starts": i32(starts)}
    for name in (provider, "cpu"):
        assert_refused(name, node("VarlenCausalConvWithState", conv), fed(conv), "must rise from 0")
        assert_refused(name, node("GatedDeltaNet", delta, **RAW), delta, "must rise from 0")


def test_states_for_speculative_decoding_are_refused_by_name(provider):
    feeds = arrays(x=(2, 8, 2), w=(8, 1, 4))
    assert_refused(provider, node("CausalConvWithState", feeds, state_window=2), fed(feeds), "state_window=2")


SAMPLES = [
    Sample(
        'y, present = com.microsoft.CausalConvWithState<channels_last=1, activation="silu">(x, w, bias)',
        {"x": (1, 128, 256), "w": (256, 1, 4), "bias": (256,)},
        outputs="y present",
        sectors=1.1,
    ),
    Sample(
        """y, present = com.microsoft.GatedDeltaNet<update_rule="linear", qk_l2_norm=1>(
               q, k, v, "", "", "", past)""",
        {"q": (1, 1, 2, 128), "k": (1, 1, 2, 128), "v": (1, 1, 4, 128), "past": (1, 4, 128, 128)},
        outputs="y present",
        dtypes=("float32",),
    ),
]
