"""The files beside a model that hold its weights."""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import ModelError, printable
from ep_cuda.core.mapped import MappedFile

LFS_POINTER = b"version https://git-lfs"
LFS_REMEDY = "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file directly."
# Less than this is read, which makes a session independent of its files.
_FEWEST_MAPPED_BYTES = 64 << 20
_MOST_MAPPED_FILES = 256  # each keeps a descriptor open


def open_files(locations: Collection[str], model: str | None) -> tuple[dict[str, Array], list[MappedFile]]:
    """The bytes at each location, and the files among them that are mapped. `model` is a path."""
    paths = {location: _find(location, model) for location in locations}
    sizes = {path: path.stat().st_size for path in paths.values()}
    mapped: dict[Path, MappedFile] = {}
    if sum(sizes.values()) >= _FEWEST_MAPPED_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_MAPPED_FILES]
        mapped = {path: _mapped(path) for path in largest if sizes[path]}
    contents = {
        path: mapped[path].bytes if path in mapped else np.frombuffer(path.read_bytes(), np.uint8)
        for path in sizes
    }
    for path, data in contents.items():
        if data[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
            raise ModelError(printable(f"The external data '{path}' {LFS_REMEDY}"))
    return {location: contents[path] for location, path in paths.items()}, list(mapped.values())


def _mapped(path: Path) -> MappedFile:
    with open(path, "rb") as file:
        return MappedFile(str(path), file)


def _find(location: str, model: str | None) -> Path:
    def refusal(complaint: str) -> ModelError:
        owner = f"'{model}'" if model else "the model"
        return ModelError(printable(f"The external data '{location}' of {owner} {complaint}"))

    folder = Path(model or "model").absolute().parent.resolve()
    # Hugging Face's cache links a model and its data into one folder of blobs.
    homes = [folder, Path(model).resolve().parent] if model else [folder]
    named = Path(os.path.normpath(folder / location))
    path = Path(os.path.realpath(named)) if "\0" not in location else None
    if not (path and named.is_relative_to(folder) and any(map(path.is_relative_to, homes))):
        raise refusal(
            "lies outside the model's folder, and is not read. "
            "Put a copy beside the model, and save the model with that location."
        )
    if not path.is_file():
        remedy = "Download or copy it there." if model else "Pass the model's path instead of its contents."
        raise refusal(f"is missing: there is no file '{named}'. {remedy}")
    return path
