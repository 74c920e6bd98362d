"""PagedAttention. onnxruntime has it only on GPUs, so its GroupQueryAttention takes each sequence in turn."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from tests.harness import assert_same, check_with_the_cpu, session_on
from tests.models import Sample, random
from tests.ops.contrib.test_contrib_attention import arrays, i32, microsoft_node
from tests.ops.kv_cache import test_group_query_attention as grouped
from tests.ops.kv_cache.test_group_query_attention import PASTS, floats_as, rms_normalised
from tests.ops.sequence_models import assert_refused, by_onnxruntime

ORDER = (
    "q k v past_key past_value starts pasts table cos sin slots sink q_norm k_norm k_scale v_scale metadata"
)
PAGE = 16
CLOSE = {"float16": {"rtol": 4e-3, "atol": 4e-3}, "bfloat16": {"rtol": 3e-2, "atol": 3e-2}}


def node(feeds, **attributes):
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int("cos" in feeds)} | attributes
    return microsoft_node("PagedAttention", ORDER, feeds, "y keys values", **attributes)


def rows_of(feeds, sequence, positions):
    return feeds["table"][sequence, positions // PAGE] * PAGE + positions % PAGE


def operands(pasts, counts, dtype="float16", **more):
    """The pages are shuffled, and the rows that hold no token are NaN."""
    width = max(np.add(pasts, counts)) // PAGE + 2
    table = np.random.default_rng(0).permutation(len(pasts) * width).reshape(-1, width)
    table[np.arange(width) * PAGE >= np.add(pasts, counts)[:, None]] = -1
    angles, tokens = random((600, 16), seed=9), sum(counts)
    feeds = arrays(q=(tokens, 128), k=(tokens, 64), v=(tokens, 64), **more) | {
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }
    feeds |= {
        "starts": i32([0, *np.cumsum(counts)]),
        "pasts": i32(pasts),
        "table": i32(table),
        "metadata": i32([0, 0, 0]),
    }
    used = np.concatenate([rows_of(feeds, n, np.arange(past)) for n, past in enumerate(pasts)])
    for seed, name in enumerate(PASTS):
        rows = np.full((table.size * PAGE, 2, 32), np.nan, "float32")
        rows[used] = random((len(used), 2, 32), seed=seed)
        feeds[name] = rows.reshape(-1, PAGE, 2, 32)
    return floats_as(dtype, feeds)


def by_sequence(feeds, **attributes):
    wide, outputs = floats_as("float32", feeds), []
    caches = [wide[name].reshape(-1, 2, 32) for name in PASTS]
    if "q_norm" in wide:
        wide |= {x: rms_normalised(wide[x], wide[f"{x}_norm"], 1e-6) for x in "qk"}
    for n, (past, start, end) in enumerate(
        zip(feeds["pasts"], feeds["starts"], feeds["starts"][1:], strict=False)
    ):
        if end > start:
            rows = rows_of(feeds, n, np.arange(past + end - start))
            own = {x: wide[x][None, start:end] for x in "qkv"} | {
                x: wide[x] for x in ("cos", "sin", "sink") if x in wide
            }
            own |= {
                name: cache[rows[:past]].swapaxes(0, 1)[None]
                for name, cache in zip(PASTS, caches, strict=True)
            }
            own |= {"last": i32([len(rows) - 1]), "total": i32(len(rows))}
            y, *presents = by_onnxruntime(grouped.node(own, **attributes), own)
            outputs.append(y[0])
            for cache, present in zip(caches, presents, strict=True):
                cache[rows] = present[0].swapaxes(0, 1)
    found = np.concatenate(outputs), *(cache.reshape(feeds["past_key"].shape) for cache in caches)
    return [x.astype(feeds["q"].dtype) for x in found]


BATCHES = {
    "tokens": ([40, 0, 15, 16], [1, 1, 1, 1]),
    "a long token": ([550], [1]),
    "few tokens each, or none": ([7, 30, 3, 0, 5], [3, 0, 1, 2, 0]),
    "one prompt": ([0], [21]),
    "a long chunk": ([560], [5]),
    "prompts among tokens": ([0, 33, 5, 18], [16, 1, 0, 35]),
    "long prompts": ([0, 20], [65, 70]),
}


@pytest.mark.parametrize("batch", BATCHES)
def test_each_kind_of_batch(check, batch):
    feeds = operands(*BATCHES[batch])
    check_with_the_cpu(check, node(feeds), feeds, by_sequence(feeds), **CLOSE["float16"])


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.full)])
@pytest.mark.parametrize("batch", ["tokens", "prompts among tokens"])
def test_packed_heads_norms_sinks_and_a_window_without_older_pages(check, batch, dtype):
    feeds = operands(*BATCHES[batch], dtype, sink=(4,), q_norm=(32,), k_norm=(32,))
    expected = by_sequence(feeds, local_window_size=3, rotary_interleaved=1)
    feeds["table"][(np.arange(feeds["table"].shape[1]) + 1) * PAGE <= feeds["pasts"][:, None] - 2] = -1
    feeds["q"] = np.concatenate([feeds["q"], feeds.pop("k"), feeds.pop("v")], 1)
    check_with_the_cpu(
        check, node(feeds, local_window_size=3, rotary_interleaved=1), feeds, expected, **CLOSE[dtype]
    )


def test_without_causality(check):
    feeds = operands([4, 20], [3, 2])
    check_with_the_cpu(
        check, node(feeds, is_causal=0), feeds, by_sequence(feeds, causal=0), **CLOSE["float16"]
    )


def test_a_slot_mapping_skips_what_is_cached(check):
    feeds = operands([4, 20], [1, 1])
    expected, slots = by_sequence(feeds), [rows_of(feeds, n, past) for n, past in enumerate((4, 20))]
    for name, present in zip(PASTS, expected[1:], strict=True):
        feeds[name].reshape(-1, 64)[slots[0]] = present.reshape(-1, 64)[slots[0]]
    feeds["k"][0] = feeds["v"][0] = 77
    feeds["slots"] = i32([-1, slots[1]])
    check_with_the_cpu(check, node(feeds), feeds, expected, **CLOSE["float16"])


def test_donated_caches_are_filled_in_place(provider):
    feeds = operands(*BATCHES["tokens"])
    session = ep_cuda.InferenceSession(node(feeds), provider)
    on_device = {name: session.to_device(feeds[name]) for name in PASTS}
    y, *presents = session.run(None, feeds | on_device, donate=PASTS, on_device=["keys", "values"])
    assert_same([y, *(x.numpy() for x in presents)], by_sequence(feeds), **CLOSE["float16"])
    report = session_on(RecordingDevice(), node(feeds)).explain(feeds, donate=PASTS, on_device=True).to_dict()
    assert [launch["kernel"].partition("<")[0] for launch in report["launches"]] == [
        "append_paged",
        "attend_token",
    ]


@pytest.mark.parametrize("counts", [[1, 2], [9, 2]], ids=str)
@pytest.mark.parametrize(
    ("name", "index", "value", "complaint"),
    [
        ("starts", 0, 1, "must rise from 0"),
        ("starts", 1, -1, "must rise from 0"),
        ("starts", 1, 2**31 - 1, "must rise from 0"),
        ("starts", 2, 1, "must rise from 0"),
        ("pasts", 0, -1, "must fit"),
        ("pasts", 1, 2**31 - 1, "must fit"),
        ("table", (1, 0), -1, "names no block"),
        ("table", (1, 1), 6, "names no block"),
        ("slots", 0, -2, "names no block"),
        ("slots", 0, 6 * PAGE, "names no block"),
    ],
)
def test_bad_indices(provider, counts, name, index, value, complaint):
    feeds = operands([4, 20], counts) | ({"slots": i32(range(sum(counts)))} if name == "slots" else {})
    feeds[name][index] = value
    for chosen in (provider, "cpu"):
        assert_refused(chosen, node(feeds), feeds, complaint)


def test_what_is_not_supported_is_named(provider):
    feeds = operands([4], [1])
    assert_refused(provider, node(feeds, kv_cache_layout="LATENT"), feeds, "kv_cache_layout")


SAMPLES = [
    Sample(
        """y, keys, values = com.microsoft.PagedAttention<num_heads=8, kv_num_heads=2, do_rotary=1>(
               q, "", "", past_key, past_value, starts, pasts, table, cos, sin)""",
        {
            "q": (2 * tokens, 768),
            "cos": (256, 32),
            "sin": (256, 32),
            **dict.fromkeys(PASTS, (32, PAGE, 2, 64)),
        }
        | {
            "starts": i32([0, tokens, 2 * tokens]),
            "pasts": i32([192, 192]),
            "table": i32(range(32)).reshape(2, 16),
        },
        outputs="y keys values",
        dtypes=("float16",),
        wide=0.7,  # each thread reads the number of the page that it loads from
    )
    for tokens in (1, 64)
]
