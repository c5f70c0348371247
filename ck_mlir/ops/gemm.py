"""The GEMM family: matrix products, general contractions, row reductions and groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ck_mlir.arguments import refuse
from ck_mlir.dtypes import DType, f32
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Epilogue, Product, common_fields
from ck_mlir.ops.labels import (
    FIXED,
    Labels,
    loosened_input,
    loosened_operand,
    matmul_labels,
    parse_subscripts,
    with_any_alignment,
    with_symbols,
)
from ck_mlir.ops.operands import Operand, check_broadcast, is_scalar, output_type
from ck_mlir.ops.quantized import Quantized, describe_factors
from ck_mlir.signature import Parameter, Role, Signature, TensorType
from ck_mlir.tracing import Function, trace

# How many eager calls that differ only in these sizes get kernels of their own.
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
        labels = parse_subscripts(subscripts, a, b)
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
        if type(self) in (Contraction, GroupedGemm):  # one has the user's own labels, and the other no fixed size
            return
        for letters, patience in _PATIENCE.items():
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
            _extras=tuple(loosened_input(x, f"d{i}", self._out, out_axes, letters) for i, x in enumerate(self._extras)),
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
        raise OperandError(
            "every tensor operand of a grouped GEMM is a list, with one tensor per group. "
            "For runs of the rows of one matrix, pass offsets=."
        )
    if len({len(x) for x in lists}) != 1:
        raise OperandError(f"the lists have {[len(x) for x in lists]} entries; each needs one per group.")
    return [[x if x is None or is_scalar(x) else x[i] for x in arguments] for i in range(len(lists[0]))]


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
