"""The valid models that the loader's fuzzer starts from."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.models import f32, i64, random
from tests.node_cases import as_value, every_case
from tests.samples import EVERY_SAMPLE

_HEADER = '<ir_version: 10, opset_import: ["": 22, "local": 1]>'
_FUNCTION = '<domain: "local", opset_import: ["": 22, "local": 1]>'
_X = random((2, 4))
_MOST_SEED_BYTES = 1 << 18

# What the kernels' samples lack: subgraphs, functions, sequences, strings and work on constants.
_STRUCTURED = {
    "functions": (
        f"""g (float[n, 4] x) => (float[n, 4] y) {{ t = local.Twice <gain = 3.0> (x)  y = local.Scale (t) }}
        {_FUNCTION} Twice <gain> (a) => (b) {{
            c = local.Scale <gain: float = @gain> (a)  b = local.Scale (c) }}
        {_FUNCTION} Scale <gain: float = 2.0> (a) => (b) {{
            k = Constant <value_float: float = @gain> ()  b = Mul (a, k) }}""",
        {"x": _X},
    ),
    "branches": (
        """g (float[n, 4] x, bool c) => (float[n, 4] y) <float[4] w = {1, 2, 3, 4}, float[n, 4] t> {
            t = Relu (x)
            y = If (c) <then_branch = a () => (float[n, 4] p) { p = Add (t, w) },
                else_branch = b () => (float[n, 4] q) <float k = {2}> { q = Mul (x, k) }> }""",
        {"x": _X, "c": np.array(True)},
    ),
    "loops": (
        """g (float[n, 4] x) => (y, z, s) <int64 m = {3}, bool c = {1}> {
            y, z = Loop (m, c, x) <body = b (int64 i, bool go, float[n, 4] v) => (on, w, u) {
                on = Identity (go)  w = Add (v, x)  u = Neg (w) }>
            s = Scan (z) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_directions = [1],
                body = r (row) => (out) { out = Abs (row) }> }""",
        {"x": _X},
    ),
    "sequences": (
        """g (seq(float[2, 4]) s, optional(float[2, 4]) o) => (y, h) <int64 at = {1}> {
            x = OptionalGetElement (o)  h = OptionalHasElement (o)  l = SequenceInsert (s, x, at)
            m = SequenceMap (l) <body = b (float[2, 4] v) => (float[2, 4] w) { w = Neg (v) }>
            e = SequenceErase (m)  j = ConcatFromSequence <axis = 0> (e)
            p = SplitToSequence <axis = 1> (j, at)  y = SequenceAt (p, at) }""",
        {"s": [_X, _X], "o": _X},
    ),
    "constants": (
        """g (float[n, 4] x) => (y, z) <int64[2] s = {2, 4}, int64[2] r = {2, 1}, float a = {0},
            float b = {4}, float d = {1}, int64[4] p = {0, 1, 0, 1}> {
            k = ConstantOfShape <value = float[1] {2}> (s)  l = Range (a, b, d)  e = Expand (l, s)
            m = Mul (k, e)  t = Tile (m, r)  q = Pad (t, p)  z = Cos (q)  y = MatMul (x, t) }""",
        {"x": _X},
    ),
    "shapes": (
        """g (float[n, 4] x, int64[m] i) => (y, z) <int64[1] a = {0},
            int64[1] b = {1}, int64[2] c = {2, -1}> {
            s = Shape (x)  n = Slice (s, a, b)  t = Concat <axis = 0> (n, c)  r = Reshape (x, t)
            u = Unsqueeze (r, b)  v = Transpose <perm = [0, 2, 1, 3]> (u)  w = Flatten (v)
            y, z = Split <axis = 1, num_outputs = 2> (g)  g = Gather (w, i) }""",
        {"x": _X, "i": i64([1, 0, -1])},
    ),
    "strings": (
        """g (string[2] x) => (y, z) <string[2] w = {"a", "b"}, int64[1] r = {2}> {
            t = Tile (w, r)  z = StringNormalizer <case_change_action = "UPPER"> (t)
            y = StringConcat (x, w) }""",
        {"x": np.array(["p", "q"], object)},
    ),
    "layer": (
        """g (float[b, n, 4] x) => (y) <float[4, 4] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6, 7},
            float[4] v = {1, 2, 3, 4}, float h = {0.5}> {
            q = MatMul (x, w)  k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul (q, k)  t = Mul (s, h)
            p = Softmax (t)  o = MatMul (p, x)  m = MatMul (o, w)  a = Add (m, v)  g = Gelu (a)
            r = Add (g, x)  y = LayerNormalization (r, v, v) }""",
        {"x": random((2, 3, 4))},
    ),
}


class Seed(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict


def structured_seeds():
    seeds = [
        Seed(name, onnx.parser.parse_model(_HEADER + text), feeds)
        for name, (text, feeds) in _STRUCTURED.items()
    ]
    sparse = onnx.parser.parse_model(_HEADER + "g (float[2, 4] x) => (y) { y = Add (x, w) }")
    parts = numpy_helper.from_array(f32([7, 9]), "w"), numpy_helper.from_array(i64([1, 5]))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, (2, 4)))
    return [*seeds, Seed("sparse", sparse, {"x": _X})]


def sample_seeds():
    """One for each of the kernels' samples."""
    firsts = (case for case in EVERY_SAMPLE if case.values[1] == case.values[0].dtypes[0])
    seeds = (Seed(case.id, *case.values[0].build(case.values[1])) for case in firsts if _is_installed(case))
    return [seed for seed in seeds if seed.model.ByteSize() <= _MOST_SEED_BYTES]


def _is_installed(case):
    return case.values[0].opset <= onnx.defs.onnx_opset_version()


def node_test_seeds():
    seeds = []
    for name, case in every_case().items():
        if "expanded" not in name:
            inputs = zip(case.model.graph.input, case.data_sets[0][0], strict=False)
            seeds.append(Seed(name, case.model, {port.name: as_value(x) for port, x in inputs}))
    return seeds
