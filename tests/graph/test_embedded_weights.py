"""The weights inside a file are found without protobuf, and must be those that protobuf would find."""

import os
import threading

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ep_cuda
from ep_cuda.graph.load import embedded
from ep_cuda.graph.load.embedded import _varint
from ep_cuda.graph.load.loader import load_model
from tests.models import build, random

WEIGHTS = {"a": random((4099,)), "small": random((1,)), "b": random((3, 4099)) + 1}


def summing():
    return build("s = Add(a, b)  t = Add(s, small)  y = Add(t, x)", {"x": WEIGHTS["a"]}, "y", WEIGHTS)


def field(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def with_initializer(data):
    """A second `graph` field, which protobuf merges into the first."""
    return summing().SerializeToString() + field(7, field(5, data))


def tensor(name, array):
    return numpy_helper.from_array(array, name).SerializeToString()


def unpacked(name, array):
    """With a field for each element, as protobuf allows."""
    head = onnx.TensorProto(name=name, dims=array.shape, data_type=onnx.TensorProto.FLOAT).SerializeToString()
    return head + b"".join(b"\x25" + element.tobytes() for element in array)


SPELLINGS = {
    "plain": lambda: summing().SerializeToString(),
    "a graph in two parts": lambda: with_initializer(tensor("c", random((5000,)))),
    "an exact repeat": lambda: with_initializer(tensor("a", WEIGHTS["a"])),
    "no name": lambda: with_initializer(tensor("", random((5000,)))),
    "raw_data twice": lambda: with_initializer(tensor("c", random((5000,))) + field(9, bytes(20000))),
    "few wide elements": lambda: with_initializer(tensor("c", random((3000,)).astype(np.float64))),
    "unknown fields": lambda: with_initializer(
        tensor("c", random((5000,))) + b"\xfd\x071234\xf9\x0712345678"
    ),
    "unpacked": lambda: with_initializer(unpacked("c", random((5000,)))),
    "many fields after raw_data": lambda: with_initializer(tensor("c", random((5000,))) + b"\x10\x01" * 300),
    "a group": lambda: with_initializer(tensor("c", random((5000,))) + b"\xfb\x07\xfc\x07"),
}


@pytest.mark.parametrize("is_file", [True, False])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_they_are_what_protobuf_reads(tmp_path, spelling, is_file):
    (path := tmp_path / "model.onnx").write_bytes(data := SPELLINGS[spelling]())
    expected = {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer if t.name}
    found = {value.name: x for value, x in load_model(path if is_file else data).constants.items()}
    np.testing.assert_equal(found, expected)
    assert all(x.flags.aligned for x in found.values())


def test_protobuf_never_sees_them(monkeypatch):
    parsed, parse = [], onnx.load_model_from_string
    monkeypatch.setattr(onnx, "load_model_from_string", lambda data: parsed.append(len(data)) or parse(data))
    load_model(SPELLINGS["plain"]())
    assert 0 < max(parsed) < 1000


def test_elements_are_not_walked_one_by_one(monkeypatch):
    read, read_varint = [], embedded._read_varint
    monkeypatch.setattr(embedded, "_read_varint", lambda *given: read.append(1) or read_varint(*given))
    load_model(SPELLINGS["unpacked"]())
    assert 0 < len(read) < 1000


def test_a_file_cut_inside_them_is_refused(tmp_path):
    data = SPELLINGS["plain"]()
    for end in range(300, len(data) - 100, 997):
        (path := tmp_path / "cut.onnx").write_bytes(data[:end])
        with pytest.raises(ep_cuda.Error, match=r"cut\.onnx"):
            load_model(path)


def test_a_session_outlives_a_rewrite_of_its_file(tmp_path):
    onnx.save(summing(), path := tmp_path / "model.onnx")
    session = ep_cuda.InferenceSession(path, "cpu")
    path.write_bytes(b"gone")
    a, small, b = WEIGHTS.values()
    np.testing.assert_array_equal(session.run(None, {"x": a})[0], a + b + small + a)


def test_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_bytes, args=[SPELLINGS["plain"]()])
    writer.start()
    np.testing.assert_equal({value.name: x for value, x in load_model(path).constants.items()}, WEIGHTS)
    writer.join()
