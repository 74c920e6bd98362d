"""Writes values in the forms that --input reads."""

import itertools
import tempfile
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import InputError, printable
from ep_cuda.graph.model import Port


def check_destination(path: Path, names: Collection[str], role: str) -> None:
    """Before the run, so that a mistake costs no time. `role` is "input" or "output"."""
    suffix = _suffix(path)
    if suffix not in (".npz", ".npy", ".pb", "") or (not suffix and path.is_file()):
        raise InputError(f"Cannot write {str(path)!r}. Name a .npz, .npy or .pb file, or a folder.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: there is no folder {str(path.parent)!r}.")
    if suffix in (".npy", ".pb") and len(names) != 1:
        raise InputError(
            f"A {suffix} file holds one value, but there are {len(names)} {role}s. "
            "Name a .npz file or a folder."
        )


def save(path: Path, values: Mapping[str, Any], ports: Mapping[str, Port], role: str) -> None:
    """A folder gets ONNX's test data: output_0.pb and so on. No name from the model becomes a path."""
    suffix = _suffix(path)
    if not suffix:
        path.mkdir(exist_ok=True)
        for index, (name, value) in enumerate(values.items()):
            save(path / f"{role}_{index}.pb", {name: value}, ports, role)
        for index in itertools.count(len(values)):  # an earlier save's, which would be read with these
            if not (stale := path / f"{role}_{index}.pb").is_file():
                break
            stale.unlink()
        return
    # A failure leaves the old file as it was.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ep-cuda-") as folder:
        draft = Path(folder, "draft")
        if suffix == ".npz":
            with zipfile.ZipFile(draft, "w") as archive:
                for name, value in values.items():
                    with archive.open(f"{printable(name)}.npy", "w", force_zip64=True) as member:
                        np.save(member, _for_numpy(name, value), allow_pickle=False)
        else:
            ((name, value),) = values.items()
            with draft.open("wb") as file:
                if suffix == ".npy":
                    np.save(file, _for_numpy(name, value), allow_pickle=False)
                else:
                    file.write(_message(value, ports[name]).SerializeToString())
        draft.replace(path)


def _suffix(path: Path) -> str:
    return "" if path.is_dir() else path.suffix.lower()


def _for_numpy(name: str, value: Any) -> Array:
    if not isinstance(value, np.ndarray):
        raise InputError(f"{name!r} is not a tensor, so NumPy's files cannot hold it. Name a folder instead.")
    if value.dtype.type.__module__ != "numpy":  # some of ml_dtypes' types would be saved unreadably
        return value.view(f"V{value.itemsize}")
    return value.astype(str) if value.dtype == object else value


def _message(value: Any, port: Port) -> Any:
    if value is None:
        return onnx.OptionalProto(name=port.name)
    if port.type.optional:
        return numpy_helper.from_optional(value, port.name)
    if isinstance(value, list):
        return numpy_helper.from_list(value, port.name)
    return numpy_helper.from_array(value, port.name)
