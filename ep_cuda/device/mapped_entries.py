"""Entries of the disk cache that are too large to copy: data that is mapped, and a table that describes it.

A file holds the data, a CRC-32 for each block of that, the table, the data's length, and the SHA-256 of all
that follows the data. Checksums guard against damage; who may write an entry is the cache's concern.
"""

import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.mapped import MappedFile, release_pages
from ep_cuda.core.threads import in_threads
from ep_cuda.device.cache import open_entry, store_pieces

_BLOCK_BYTES = 16 << 20
# Less is read, since a mapping keeps a descriptor open.
_FEWEST_MAPPED_BYTES = 16 << 20
_CHECKSUM_BYTES, _LENGTH_BYTES, _DIGEST_BYTES = 4, 8, hashlib.sha256().digest_size


class MappedEntry(NamedTuple):
    data: Array
    table: bytes
    file: MappedFile | None


class _CheckedFile(MappedFile):
    def __init__(self, path: str, file: BinaryIO, nbytes: int, checksums: bytes) -> None:
        super().__init__(path, file)
        self.data, self._checksums = self.bytes[:nbytes], checksums

    def _is_intact(self) -> bool:
        """Tools touch the files of a cache, and copy it over itself."""
        return _checksums(self.data) == self._checksums


def store_mapped_entry(key: str, pieces: Iterable[Array], nbytes: int, table: bytes) -> bool:
    """The pieces are arrays of `nbytes` bytes in all. As `store_pieces` otherwise."""
    tail_bytes = _checksum_bytes(nbytes) + len(table) + _LENGTH_BYTES + _DIGEST_BYTES
    return store_pieces(key, _contents(pieces, table), nbytes + tail_bytes)


def _contents(pieces: Iterable[Array], table: bytes) -> Iterator[bytes | memoryview]:
    checksums: list[int] = []
    nbytes = 0
    for piece in pieces:
        while piece.size:
            if nbytes % _BLOCK_BYTES == 0:
                checksums.append(0)
            part, piece = np.split(piece, [_BLOCK_BYTES - nbytes % _BLOCK_BYTES])
            checksums[-1] = zlib.crc32(part.data, checksums[-1])
            nbytes += part.size
            yield part.data
            release_pages(part.size)
    tail = _packed(checksums) + table + nbytes.to_bytes(_LENGTH_BYTES)
    yield tail + hashlib.sha256(tail).digest()


def read_mapped_entry(key: str) -> MappedEntry | None:
    """None if it is missing, or any byte of it is damaged."""
    try:
        with open_entry(key) as (path, file):
            end = file.seek(-_LENGTH_BYTES - _DIGEST_BYTES, os.SEEK_END)
            length, digest = file.read(_LENGTH_BYTES), file.read()
            if (nbytes := int.from_bytes(length)) > end:
                return None
            file.seek(nbytes)
            tail = file.read(end - nbytes)
            if hashlib.sha256(tail + length).digest() != digest:
                return None
            checksums, table = tail[: _checksum_bytes(nbytes)], tail[_checksum_bytes(nbytes) :]
            file.seek(0)
            mapped = (
                _CheckedFile(str(path), file, nbytes, checksums) if nbytes >= _FEWEST_MAPPED_BYTES else None
            )
            data = mapped.data if mapped else np.frombuffer(file.read(nbytes), np.uint8)
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    return MappedEntry(data, table, mapped) if _checksums(data) == checksums else None


def _checksums(data: Array) -> bytes:
    def of_block(start: int) -> int:
        found = zlib.crc32(data[start : start + _BLOCK_BYTES].data)
        release_pages(_BLOCK_BYTES)
        return found

    return _packed(in_threads(of_block, range(0, data.size, _BLOCK_BYTES)))


def _packed(checksums: Iterable[int]) -> bytes:
    return b"".join(checksum.to_bytes(_CHECKSUM_BYTES) for checksum in checksums)


def _checksum_bytes(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES) * _CHECKSUM_BYTES
