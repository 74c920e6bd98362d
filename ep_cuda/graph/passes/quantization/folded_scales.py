"""Folds the zero point, the scales and the bias after an 8-bit product into one multiply-add.

Such a product is bound by its epilogue's instructions. Folding changes the last bits of a float32, so it is
done only where a QuantizeLinear or a half type rounds those away.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from ep_cuda.core.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, INT32, Array, DType
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Task
from ep_cuda.graph.passes.fusion.regions import Region, RegionBuilder, fits_epilogue, region_of
from ep_cuda.graph.passes.quantization.affine import Affine
from ep_cuda.graph.passes.quantization.tolerances import tolerances_of
from ep_cuda.graph.passes.rewriting import rewrites
from ep_cuda.registry.base.formula import CONVERSION, Functor, Term
from ep_cuda.registry.elementwise.pointwise import region_op
from ep_cuda.registry.gemm import requantise
from ep_cuda.registry.gemm.operands import BYTES, WIDE_SUMS
from ep_cuda.registry.quantization.matmul import WEIGHT_SUMS

_SPAN = 255  # of a byte's levels
# An integer that joins the float bias is rounded with it, by this share of its size.
_ROUNDING = 2.0**-23
_LARGEST_OFFSET = 2**22  # for which that is half a unit of the sums
_LONGEST_SUM = 2**15  # that fits int32 with such an integer and without it
_FITS_HALF = 60000
_HELD = HALVES | {FLOAT32}  # as float32, between terms


@rewrites()
@np.errstate(all="ignore")
def fold_scales(editor: Editor, product: Task) -> None:
    if not (product.op and product.op.traits.multiplies_levels and WIDE_SUMS in product.node.attributes):
        return
    reader = editor.only_reader(product.node.outputs[0])
    if not (reader and product.shapes and (region := region_of(editor, reader))):
        return
    folder = _Folder(editor, product, region)
    if (folded := folder.folded()) and fits_epilogue(editor, folded.operands):
        editor.add_fused(
            region_op(folded.formula), *folded.operands, like=reader, outputs=reader.node.outputs
        )
        if folder.takes_zero_point:
            editor.rewire(product, product.node.inputs[:2])


def _zero_point_term(editor: Editor, product: Task) -> Array | None:
    """What fold_zero_points has left for the epilogue to add, if it is a constant for each column."""
    inputs = product.node.inputs
    if not editor.is_op(product, "MatMulInteger", "ConvInteger") or len(inputs) <= WEIGHT_SUMS:
        return None
    zero, sums = editor.array(inputs[2]), editor.array(inputs[WEIGHT_SUMS])
    if zero is None or sums is None or not zero.size == sums.ndim == 1:
        return None
    axes_after = (
        len(editor.shape(product.node.outputs[0]) or ()) - 2 if editor.is_op(product, "ConvInteger") else 0
    )
    return np.asarray(-zero.item() * sums.astype(FLOAT64).reshape(-1, *[1] * axes_after))


def _terms_in_sum(editor: Editor, product: Task) -> float:
    """At most. Infinite if that is not known."""
    shape = editor.shape(product.node.reads[1]) or ()
    if editor.is_op(product, "MatMulInteger"):
        shape = shape[-2:][:1]
    elif not editor.is_op(product, "ConvTranspose"):
        shape = shape[1:]
    return float(np.prod([size if isinstance(size, int) else np.inf for size in shape]))


class _Folder:
    """Builds the region anew, from its result back. Values are the old formula's, handles the new one's."""

    def __init__(self, editor: Editor, product: Task, region: Region) -> None:
        self._editor, self._product, self._region = editor, product, region
        self._builder, self._dtypes = RegionBuilder(editor), region.formula.dtypes
        self._sums = region.operands.index(product.node.outputs[0])
        self._constants = self._find_constants()
        self._tolerances = tolerances_of(region.formula, self._constants)
        self._terms = {n: term for n, term in region.formula.numbered_terms() if n in self._tolerances}
        self._readers = Counter(n for term in self._terms.values() for n in term.arguments)
        self._from_sums = {self._sums}
        for value, term in self._terms.items():
            if not self._from_sums.isdisjoint(term.arguments):
                self._from_sums.add(value)
        self._handles: dict[int, int] = {}
        self._fits_float32, self.takes_zero_point = True, False

    def folded(self) -> Region | None:
        if not (self._sums in self._tolerances and self._is_free(self._after_integers())):
            return None
        region = self._builder.finish(self._handle(len(self._dtypes) - 1))
        return region if self._fits_float32 else None

    def _find_constants(self) -> dict[int, Array]:
        arrays = enumerate(map(self._editor.array, self._region.operands))
        # One of a single element is an operand only because it adds axes to the result.
        found = {
            value: array.astype(FLOAT64)
            for value, array in arrays
            if array is not None and array.size > 1 and array.dtype in FLOATS | {INT32}
        }
        for value, term in self._region.formula.numbered_terms():
            if requantise.struct_of(term) == "Constant" and not term.arguments:
                found[value] = np.array(term.functor.members[0], FLOAT64)
        return found

    def _after_integers(self) -> int:
        """The first float that is computed from the sums."""
        return min((n for n in self._from_sums if self._dtypes[n] in FLOATS), default=self._sums)

    def _is_free(self, value: int) -> bool:
        return value in self._from_sums and bool(self._tolerances[value].all())

    def _handle(self, value: int) -> int:
        if value not in self._handles:
            self._handles[value] = self._compute(value)
        return self._handles[value]

    def _compute(self, value: int) -> int:
        builder, term = self._builder, self._terms.get(value)
        if term is None:
            return builder.read(self._region.operands[value])
        if self._is_free(value) and (affine := self._expanded(value)):
            return self._typed(affine, term.dtype)
        name, first = str(term.functor.name), (*term.arguments, -1)[0]
        if name.startswith("Level<") and self._readers[first] == 1 and self._is_free_steps(first):
            return builder.apply(requantise.saturated(term.dtype), term.dtype, self._above_lowest(first, 1))
        if self._is_free_steps(value):
            steps = requantise.steps_of_share(_lowest_steps(term))
            return builder.apply(steps, FLOAT32, self._above_lowest(value, _SPAN))
        if name in ("Gelu", "HalfGelu") and self._is_free(value) and self._is_free(first):
            # A half keeps the digits of small results, whereas a level does not.
            is_coarse = requantise.COARSE_GELU_ERROR <= self._tolerances[value].min() < np.inf
            if is_coarse and (x := self._affine(first)).most < np.finfo(FLOAT32).max:
                return builder.apply(requantise.COARSE_GELU, term.dtype, self._evaluated(x))
        return builder.apply(term.functor, term.dtype, *map(self._handle, term.arguments))

    def _is_free_steps(self, value: int) -> bool:
        term = self._terms.get(value)
        return bool(term and str(term.functor.name).startswith("Steps<") and self._is_free(term.arguments[0]))

    def _above_lowest(self, steps: int, unit: int) -> int:
        """The level that a Steps would find, unrounded, counted from the lowest in this unit."""
        term = self._terms[steps]
        (x,), scale, lowest = term.arguments, np.array(term.functor.members[0], FLOAT64), _lowest_steps(term)
        if not lowest and (before := self._terms.get(x)) and before.functor.name == "Relu":
            (x,) = before.arguments
        scaled = self._combined(self._affine(x), lambda a: a.times(1 / (scale * unit)))
        return self._evaluated(self._combined(scaled, lambda a: a.plus(Affine((), np.array(-lowest / unit)))))

    def _affine(self, value: int) -> Affine:
        if value in self._constants:
            return Affine((), self._constants[value])
        if self._readers[value] == 1 and value not in self._handles and (found := self._expanded(value)):
            return found
        term = self._terms.get(value)
        is_byte = term and term.functor.name == "Centred" and self._dtypes[term.arguments[0]] in BYTES
        return Affine.of(self._handle(value), _SPAN if is_byte or self._is_free_steps(value) else np.inf)

    def _expanded(self, value: int) -> Affine | None:
        """None unless its term is linear."""
        if (term := self._terms.get(value)) is None or not self._tolerances[value].all():
            return None
        name, arguments = term.functor.name, term.arguments
        if term.functor == requantise.UNROUNDED or (term.functor == CONVERSION and term.dtype == FLOAT32):
            if self._dtypes[arguments[0]] == INT32 and value in self._from_sums:
                return self._converted(value)
            return self._affine(arguments[0]) if self._dtypes[arguments[0]] in _HELD else None
        if name not in ("Add", "Sub", "Mul") or len(arguments) != 2 or term.dtype not in _HELD:
            return None
        a, b = arguments
        if name == "Mul":
            a, b = (b, a) if a in self._constants else (a, b)
            if a in self._constants or b not in self._constants:
                return None
            return self._combined(self._affine(a), lambda x: x.times(self._constants[b]))
        if value not in self._from_sums:  # it may cancel exactly
            return None
        left = self._affine(a)
        right = self._combined(self._affine(b), lambda x: x.times(np.array(-1.0 if name == "Sub" else 1.0)))
        left, right = (left, right) if left.addends else (right, left)
        return self._combined(left, lambda x: x.plus(right))

    def _converted(self, reals: int) -> Affine | None:
        """The sums as floats, with the integers that are added to them as a shift if they are small."""
        (total,), sums = self._terms[reals].arguments, self._sums
        offsets = [x for x in [_zero_point_term(self._editor, self._product)] if x is not None]
        has_zero_point = bool(offsets)
        if total != sums:
            term = self._terms[total]
            others = [self._constants.get(n) for n in term.arguments if n != sums]
            if term.functor.name != "Add" or len(others) != 1 or others[0] is None:
                return None
            offsets.append(others[0])
        length, offset = _terms_in_sum(self._editor, self._product), np.asarray(sum(offsets))
        is_small = np.abs(offset) <= np.minimum(self._tolerances[reals] / _ROUNDING, _LARGEST_OFFSET)
        if not (
            is_small.all() and length <= _LONGEST_SUM and self._readers[sums] == self._readers[total] == 1
        ):
            return Affine.of(self._builder.apply(CONVERSION, FLOAT32, self._handle(total)), 2.0**31)
        self.takes_zero_point = has_zero_point
        raw = Affine.of(self._builder.apply(CONVERSION, FLOAT32, self._handle(sums)), _SPAN**2 * length)
        return raw._replace(shift=offset if offsets else None)

    def _combined(self, x: Affine, change: Callable[[Affine], Affine | None]) -> Affine:
        found = change(x) or change(Affine.of(self._evaluated(x), x.most))
        assert found is not None
        return found

    def _typed(self, x: Affine, dtype: DType) -> int:
        handle = self._evaluated(x)
        if dtype == FLOAT16 and x.most < _FITS_HALF:
            return self._builder.apply(requantise.FITS_HALF, dtype, handle)
        return (
            handle
            if self._builder.dtype(handle) == dtype
            else self._builder.apply(requantise.UNROUNDED, dtype, handle)
        )

    def _evaluated(self, x: Affine) -> int:
        builder = self._builder
        total: int | None = None if x.shift is None else self._constant(x.shift)
        for handle, factor, _ in sorted(x.addends, key=lambda addend: not _is_one(addend.factor)):
            if _is_one(factor):
                total = handle if total is None else builder.apply(Functor("Add"), FLOAT32, handle, total)
            elif total is None:
                total = builder.apply(Functor("Mul"), FLOAT32, handle, self._constant(factor))
            else:
                total = builder.apply(Functor("MulAdd"), FLOAT32, handle, self._constant(factor), total)
        assert total is not None
        return total

    def _constant(self, array: Array) -> int:
        limits, sizes, narrow = np.finfo(FLOAT32), np.abs(array), np.asarray(array, FLOAT32)
        self._fits_float32 &= bool(
            ((sizes >= limits.smallest_normal) & (sizes <= limits.max) | (sizes == 0)).all()
        )
        if narrow.size == 1:
            return self._builder.constant(narrow)
        return self._builder.read(self._editor.constant(narrow, f"constant of {self._product.node.name}"))


def _is_one(factor: Array) -> bool:
    return factor.size == 1 and factor.item() == 1


def _lowest_steps(steps: Term) -> int:
    scale, _, low, _ = np.array(steps.functor.members, FLOAT64)
    return round(float(low / scale))
