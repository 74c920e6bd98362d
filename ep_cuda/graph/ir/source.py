"""A model as it was saved, which is kept for pickling."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from ep_cuda.core.dtypes import Array
from ep_cuda.core.mapped import MappedFile, release_pages
from ep_cuda.core.threads import in_threads

_HASHED_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Source:
    """Part of a protobuf message keeps all of its memory alive, so the weights are held apart.

    Pickled sessions store the first two fields: their meaning must not change.
    """

    skeleton: bytes  # a ModelProto whose large tensors are external
    blobs: Mapping[str, Array]  # the bytes at each of its locations
    mapped: Sequence[MappedFile] = ()
    # Whether all of it is on disk already. `replace` drops this, since an edit may add what is not.
    is_from_files: bool = field(default=False, init=False)

    def read_from_files(self) -> "Source":
        source = Source(self.skeleton, self.blobs, self.mapped)
        object.__setattr__(source, "is_from_files", True)
        return source

    @property
    def nbytes(self) -> int:
        return len(self.skeleton) + sum(blob.nbytes for blob in self.blobs.values())

    def digest(self) -> str:
        """Of every byte, as it is held here and not as its file has it by now."""

        def of_piece(piece: Array) -> bytes:
            found = hashlib.sha256(piece.data).digest()
            release_pages(piece.size)
            return found

        self.check()
        blobs = self.blobs.values()
        pieces = [x[at : at + _HASHED_AT_ONCE] for x in blobs for at in range(0, x.size, _HASHED_AT_ONCE)]
        layout = repr([len(self.skeleton), *((key, blob.size) for key, blob in self.blobs.items())])
        return hashlib.sha256(
            b"".join([layout.encode(), self.skeleton, *in_threads(of_piece, pieces)])
        ).hexdigest()

    def proto(self) -> onnx.ModelProto:
        return onnx.load_model_from_string(self.skeleton)

    def check(self) -> None:
        """Call before reading weights on the host, once the model is loaded."""
        for file in self.mapped:
            file.check()

    def watch(self, file: MappedFile) -> None:
        """`check` is to cover this too, as it holds weights that were made from the model's."""
        object.__setattr__(self, "mapped", [*self.mapped, file])

    def attach(self, graph: ir.Graph) -> None:
        """Gives the external tensors of the skeleton's graph their elements, without copying them."""
        for each in (graph, *graph.subgraphs()):
            for value in each.initializers.values():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = self._tensor(value.const_value)
            for node in each:
                held = node.attributes.get("value")
                if held is not None and isinstance(held.value, ir.ExternalTensor):
                    node.attributes["value"] = ir.AttrTensor("value", self._tensor(held.value))

    def _tensor(self, external: ir.ExternalTensor) -> ir.TensorProtocol:
        start, shape = external.offset or 0, external.shape.numpy()
        data = self.blobs[str(external.location)][start : start + external.nbytes]
        data.flags.writeable = False
        if external.dtype.bitwidth >= 8:
            return ir.Tensor(data.view(external.dtype.numpy()).reshape(shape), name=external.name)
        packed = onnx.TensorProto(dims=shape, data_type=int(external.dtype), raw_data=data.tobytes())
        return ir.Tensor(ir.serde.TensorProtoTensor(packed).numpy(), name=external.name)
