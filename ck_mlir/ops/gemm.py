"""The GEMM family: matrix products, general contractions, row reductions and groups."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ck_mlir.arguments import refuse
from ck_mlir.dtypes import DType, f32
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Epilogue, Product, common_fields
from ck_mlir.ops.operands import Operand, check_broadcast, is_scalar, output_type
from ck_mlir.ops.quantized import Quantized, describe_factors
from ck_mlir.signature import Parameter, Role, Signature, SizePromise, TensorType
from ck_mlir.tracing import Function, trace

Labels = tuple[str, ...]
BROADCAST = ""  # the label of an axis of size 1 that is repeated
FIXED = "_"  # and of one that is never left to run time
_PATIENCE = {"m": 2, "n": 2, "k": 2, "b": 2, "bmnk": 64}


@dataclass(frozen=True, repr=False)
class Contraction(Product):
    """A product of two tensors whose axes are labelled, as in `numpy.einsum`."""

    _labels: tuple[Labels, Labels, Labels]  # of A, B and the output

    @classmethod
    def like(
        cls,
        subscripts: str,
        a: Any,
        b: Any,
        *extras: Any,
        epilogue: Epilogue = None,
        out: Any = None,
        out_dtype: Any = None,
        accumulate: bool = False,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.contract` runs for these arguments. `dynamic` lists run-time subscripts."""
        a, b = describe_factors(a, b)
        labels = _parse_subscripts(subscripts, a, b)
        return describe_product(cls, a, b, labels, extras, epilogue, out, out_dtype, accumulate, dynamic)

    @property
    def _axes(self) -> tuple[Labels, Labels, Labels]:
        return self._labels

    @property
    def _summed_axes(self) -> list[int]:
        return [axis for axis, label in enumerate(self._labels[1]) if label not in self._labels[2]]

    def _product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        number = {label: i for i, label in enumerate(dict.fromkeys(sum(self._labels, ())))}
        a_axes, b_axes, out_axes = ([number[label] for label in labels] for labels in self._labels)
        return np.asarray(np.einsum(a, a_axes, b, b_axes, out_axes, optimize=True))

    def _terms(self, a_shape: Sequence[int]) -> int:
        return math.prod(n for n, x in zip(a_shape, self._labels[0], strict=True) if x not in self._labels[2])

    def _label_sizes(self, a_shape: Sequence[int], b_shape: Sequence[int]) -> dict[str, int]:
        axes = zip(self._labels[0] + self._labels[1], (*a_shape, *b_shape), strict=False)
        return {label: size for label, size in axes if label}

    def _generalizations(self) -> Iterator[tuple[Self, int]]:
        for letters, patience in _PATIENCE.items() if type(self) not in (Contraction, GroupedGemm) else ():
            if (general := self._left_to_run_time(letters)) != self:
                yield general, patience

    @property
    def _fixed_labels(self) -> set[str]:
        operands = zip(self._factors, (self._labels[0], *[self._labels[1]] * 2), strict=False)
        quantized = [(x, axes) for x, axes in operands if isinstance(x, Quantized)]
        return {label for x, axes in quantized for label in x.fixed_labels(axes) if label}

    @property
    def _signature(self) -> Signature:
        """Scales are too few to be worth wide loads, so no variant waits for them to be aligned."""
        signature = super()._signature
        owners = zip(self._factors, self._split(signature.parameters), strict=False)
        return with_any_alignment(signature, [p for x, own in owners if isinstance(x, Quantized) for p in own[1:]])

    def _as_dynamic(self, letters: str) -> Self:
        """For the `dynamic=` of `like`."""
        op = self if letters == "" else self._left_to_run_time(letters)
        if refused := sorted(label for label in self._fixed_labels if label[0] in letters):
            raise OperandError(
                f"{refused[0]!r} cannot be left to run time, since an operand is packed or scaled in blocks along it. "
                "Leave it out of dynamic=."
            )
        return op

    def _left_to_run_time(self, letters: str) -> Self:
        """The op that serves all sizes of the axes whose labels start with these letters, as far as one can."""
        known = sorted(set("".join(sum(self._labels, ())) if type(self) is Contraction else "bmnk"))
        if not isinstance(letters, str) or not set(letters) <= set(known):
            raise OperandError(f"dynamic={letters!r} must be a string of the letters {', '.join(known)}.")

        a_axes, b_axes, out_axes = self._free_labels
        return replace(
            self,
            _a=loosened_operand(self._a, self._NAMES[0], a_axes, letters),
            _b=loosened_operand(self._b, self._NAMES[1], b_axes, letters),
            _extras=tuple(_loosened(x, f"d{i}", self._out, out_axes, letters) for i, x in enumerate(self._extras)),
            _out=with_symbols(self._out, out_axes, letters, "out"),
        )

    @property
    def _free_labels(self) -> list[Labels]:
        return [tuple(FIXED if x in self._fixed_labels else x for x in axes) for axes in self._labels]


@dataclass(frozen=True, repr=False)
class Gemm(Contraction):
    """`epilogue(a @ b, *extras)`, with numpy's rules for shapes."""

    @classmethod
    def like(  # type: ignore[override]
        cls,
        a: Any,
        b: Any,
        *extras: Any,
        epilogue: Epilogue = None,
        out: Any = None,
        out_dtype: Any = None,
        accumulate: bool = False,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.gemm` runs for these arguments.

        `dynamic` names the sizes left to run time: any of "m", "n", "k" and "b" (the batch axes).
        The strides of the tensors that have such a size are then run-time values too.
        """
        a, b = describe_factors(a, b)
        return describe_product(cls, a, b, matmul_labels(a, b), extras, epilogue, out, out_dtype, accumulate, dynamic)


@dataclass(frozen=True)
class RowReduction:
    """The "sum", "mean", "max" or "min" along each row of `function(c)`."""

    kind: str
    function: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if not (self.function is None or callable(self.function)):
            refuse(self.function, "a row reduction's function", "a function of one element, or None")
        if not isinstance(self.kind, str) or self.kind not in ("sum", "mean", "max", "min"):
            raise OperandError(f"{self.kind!r} is not a row reduction. Use 'sum', 'mean', 'max' or 'min'.")


MEAN_AND_MEAN_SQUARE = (RowReduction("mean"), RowReduction("mean", lambda c: 1.0 * c * c))


@dataclass(frozen=True)
class TracedReduction:
    kind: str
    function: Function
    out: TensorType

    @property
    def dtype(self) -> DType:
        """The type in which the row is combined."""
        return f32 if self.kind == "mean" and not self.function.dtype.is_float else self.function.dtype


@dataclass(frozen=True, repr=False)
class GemmReduce(Contraction):
    """A GEMM, and reductions along the rows of its result before that is rounded."""

    _reductions: tuple[TracedReduction, ...]

    @classmethod
    def like(  # type: ignore[override]
        cls,
        a: Any,
        b: Any,
        *extras: Any,
        reductions: Sequence[RowReduction] = MEAN_AND_MEAN_SQUARE,
        epilogue: Epilogue = None,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.gemm_reduce` runs. `out` is C, or a tuple of C and one tensor per reduction."""
        if isinstance(reductions, str | bytes) or not isinstance(reductions, Sequence):
            raise OperandError(f"reductions must be a list of ck.RowReduction values, not {reductions!r}.")
        outs = out if isinstance(out, tuple) else (out, *[None] * len(reductions))
        if len(outs) != 1 + len(reductions):
            raise OperandError(f"out has {len(outs)} tensors, but there are {1 + len(reductions)} results.")
        gemm = Gemm.like(a, b, *extras, epilogue=epilogue, out=outs[0], out_dtype=out_dtype)
        if "n" not in gemm._labels[2]:
            raise OperandError("b is a vector, so the result has no rows to reduce. Pass b[:, None].")
        traced, c = [], gemm._epilogue.dtype
        for reduction, row_out in zip(reductions, outs[1:], strict=True):
            if not isinstance(reduction, RowReduction):
                raise OperandError(f"reductions must be ck.RowReduction values, not {reduction!r}.")
            partial = TracedReduction(reduction.kind, trace(reduction.function, [c], c, "reduction"), gemm._out)
            rows = output_type(row_out, None, partial.dtype, gemm._out.shape_at({})[:-1])
            traced.append(replace(partial, out=rows))
        op = cls(**vars(gemm), _reductions=tuple(traced))
        return op._as_dynamic(dynamic)

    def _left_to_run_time(self, letters: str) -> Self:
        op = super()._left_to_run_time(letters)
        axes = self._free_labels[2][:-1]
        rows = (replace(x, out=with_symbols(x.out, axes, letters, f"row{i}")) for i, x in enumerate(op._reductions))
        return replace(op, _reductions=tuple(rows))

    @property
    def _signature(self) -> Signature:
        rows = (Parameter(f"row{i}", r.out, Role.OUTPUT) for i, r in enumerate(self._reductions))
        return replace(super()._signature, parameters=(*super()._signature, *rows))


@dataclass(frozen=True, repr=False)
class GroupedGemm(Contraction):
    """GEMMs that share types and layouts, each with its own sizes, strides and tensors."""

    _means: Mapping[str, int] = field(default_factory=dict, compare=False)

    @classmethod
    def like(  # type: ignore[override]
        cls,
        a: Sequence[Any],
        b: Sequence[Any],
        *extras: Any,
        epilogue: Epilogue = None,
        out: Sequence[Any] | None = None,
        out_dtype: Any = None,
        accumulate: bool = False,
    ) -> Self:
        """The op that `ck.grouped_gemm` runs. It serves any number of groups, of any sizes."""
        groups = [
            Gemm.like(*group[:-1], epilogue=epilogue, out=group[-1], out_dtype=out_dtype, accumulate=accumulate)
            for group in split_groups([a, b, *extras, out])
        ]
        if not groups:
            raise OperandError("a grouped GEMM is described by at least one group, and the lists are empty.")
        # Axes of size 0 or 1 hide a layout, so the group with the fewest of them speaks for all.
        clearest = max(groups, key=lambda gemm: sum(n > 1 for n in (*gemm._a.shape, *gemm._b.shape)))
        sizes = [gemm._label_sizes(gemm._a.shape, gemm._b.shape) for gemm in groups]
        busy = [x for x in sizes if 0 not in x.values()] or sizes
        means = {name: max(sum(x.get(name, 1) for x in busy) // len(busy), 1) for name in busy[0]}
        return cls(**vars(clearest._left_to_run_time("bmnk")), _means={**means, "groups": len(busy)})

    @property
    def _signature(self) -> Signature:
        return replace(super()._signature, grouped=True)

    @property
    def _example_sizes(self) -> Mapping[str, int]:
        return self._means


def row_reductions(op: Product) -> tuple[TracedReduction, ...]:
    return op._reductions if isinstance(op, GemmReduce) else ()


def split_groups(arguments: Sequence[Any]) -> list[list[Any]]:
    """One list of arguments per group. A scalar, or None, is shared by all groups."""
    lists = [x for x in arguments if not (x is None or is_scalar(x))]
    if not all(isinstance(x, list | tuple) for x in lists):
        raise OperandError("every tensor operand of a grouped GEMM is a list, with one tensor per group.")
    if len({len(x) for x in lists}) != 1:
        raise OperandError(f"the lists have {[len(x) for x in lists]} entries; each needs one per group.")
    return [[x if x is None or is_scalar(x) else x[i] for x in arguments] for i in range(len(lists[0]))]


def broadcast_labels(shape: Sequence[object], full: Sequence[object], labels: Labels) -> Labels:
    """The labels of a tensor that is broadcast to one of shape `full`."""
    skipped = len(full) - len(shape)
    axes = zip(shape, full[skipped:], labels[skipped:], strict=True)
    return tuple(label if size == whole else BROADCAST for size, whole, label in axes)


def matmul_labels(a: Operand, b: Operand) -> tuple[Labels, Labels, Labels]:
    if not a.shape or not b.shape:
        raise OperandError(f"a has shape {a.shape} and b has shape {b.shape}; each needs at least one axis.")
    a_own, b_own = ("m", "k")[-len(a.shape) :], ("k", "n")[: len(b.shape)]
    if a.shape[-1] != b.shape[-len(b_own)]:
        raise OperandError(
            f"a has shape {a.shape} and b has shape {b.shape}: K is {a.shape[-1]} in a "
            f"but {b.shape[-len(b_own)]} in b. Pass b as [K, N]; b.T makes no copy."
        )
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise OperandError(
            f"the batch axes {a.shape[:-2]} of a and {b.shape[:-2]} of b do not broadcast; each must match or be 1."
        ) from None
    names = tuple(f"b{i}" for i in range(len(batch)))
    a_batch, b_batch = (broadcast_labels(x.shape[:-2], batch, names) for x in (a, b))
    return (*a_batch, *a_own), (*b_batch, *b_own), (*names, *a_own[:-1], *b_own[1:])


def _parse_subscripts(subscripts: str, a: Operand, b: Operand) -> tuple[Labels, Labels, Labels]:
    match = (
        re.fullmatch(r"([a-zA-Z]*),([a-zA-Z]*)->([a-zA-Z]*)", "".join(subscripts.split()))
        if isinstance(subscripts, str)
        else None
    )
    if not match:
        raise OperandError(f"subscripts {subscripts!r} must be letters in the form 'gmk,gnk->mgn'.")
    for name, operand, letters in zip("ab", (a, b), match.groups(), strict=False):
        if len(letters) != len(operand.shape):
            raise OperandError(f"{name} has shape {operand.shape}, but {len(letters)} subscripts {letters!r}.")
    for letter in sorted(set("".join(match.groups()))):
        counts = [letters.count(letter) for letters in match.groups()]
        if max(counts) > 1 or sum(counts) < 2:
            raise OperandError(
                f"subscript {letter!r} of {subscripts!r} must be in two or three of the tensors, once in each."
            )
    return tuple(match[1]), tuple(match[2]), tuple(match[3])


def describe_product(
    cls: type[Any],
    a: Operand,
    b: Operand,
    labels: tuple[Labels, Labels, Labels],
    extras: Sequence[Any],
    epilogue: Epilogue,
    out: Any,
    out_dtype: Any,
    accumulate: bool,
    dynamic: str,
    *more: Any,
) -> Any:
    """`more` are the fields of `cls` that a `Contraction` lacks."""
    sizes = dict(zip(labels[0], a.shape, strict=True))
    for label, size in zip(labels[1], b.shape, strict=True):
        if sizes.setdefault(label, size) != size:
            raise OperandError(f"axis {label!r} has size {sizes[label]} in a but {size} in b; they must match.")
    shape = [sizes[label] for label in labels[2]]
    fields = common_fields(a, b, extras, epilogue, shape, out, out_dtype, accumulate, products=len(cls._NAMES) - 1)
    op = cls(*fields, labels, *more)
    for i, extra in enumerate(op._extras):
        check_broadcast(extra, shape, f"d{i}", "the result's")
    return op._as_dynamic(dynamic)


def with_any_alignment(signature: Signature, narrow: Sequence[Parameter]) -> Signature:
    """With the promise that no variant needs to align the sizes which only the `narrow` tensors would ask for."""
    if not narrow:
        return signature
    others = [p.tensor for p in signature.tensors if p not in narrow]
    aligned = {x for tensor in others for x in (*tensor.strides, tensor.offset)}
    aligned |= {n for x in others for n, stride in zip(x.shape, x.strides, strict=True) if stride == 1}
    return replace(signature, promises=tuple(SizePromise(x, 1) for x in sorted(set(signature.symbols) - aligned)))


def loosened_operand(operand: Operand, name: str, axes: Labels, letters: str) -> Operand:
    def own(number: int, x: Any) -> Any:
        if isinstance(operand, Quantized) and isinstance(x, TensorType):
            return with_symbols(x, operand.labels_of(number, axes, FIXED), letters, f"{name}{number or ''}")
        return _loosened(x, f"{name}{number or ''}", operand.tensor, axes, letters)

    return replace(operand, inputs=tuple(own(i, x) for i, x in enumerate(operand.inputs)))


def _loosened(x: Any, name: str, full: TensorType, axes: Labels, letters: str) -> Any:
    is_tensor = isinstance(x, TensorType)
    return with_symbols(x, broadcast_labels(x.shape, full.shape, axes), letters, name) if is_tensor else x


def with_symbols(tensor: TensorType, axes: Labels, letters: str, name: str) -> TensorType:
    """Leave axes to run time, and with them the offset and all strides but the contiguous one."""
    dynamic = {label for label in axes if label and label[0] in letters}
    if not dynamic:
        return tensor
    contiguous = max((i for i, stride in enumerate(tensor.strides) if stride == 1 and axes[i]), default=None)
    return TensorType(
        tensor.dtype,
        tuple(label if label in dynamic else size for label, size in zip(axes, tensor.shape, strict=True)),
        tuple(1 if i == contiguous else f"{name}_stride{i}" if label else 0 for i, label in enumerate(axes)),
        f"{name}_offset",
    )
