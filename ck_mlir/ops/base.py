"""What all ops share, and what most do: out = epilogue(product(A, B), extras), in CK's words E = f(A B, D...)."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ck_mlir.arguments import as_flag
from ck_mlir.dtypes import CK_TYPES, DType, accumulator_for, check_among, f32
from ck_mlir.errors import OperandError
from ck_mlir.ops.operands import Operand, argument_type, element_type, output_type
from ck_mlir.ops.quantized import Quantized, result_type
from ck_mlir.signature import Parameter, Role, Signature, TensorType
from ck_mlir.tracing import Function, trace

Epilogue = Callable[..., Any] | None


class Op:
    """What to compute, on which types and layouts. Every op is a frozen value."""

    _TYPES: ClassVar[tuple[DType, ...]] = CK_TYPES  # of its tensors

    def __post_init__(self) -> None:
        for parameter in self._typed_tensors:
            check_among(parameter.dtype, self._TYPES, parameter.name)

    @property
    def _typed_tensors(self) -> list[Parameter]:
        """Those that must be of `_TYPES`."""
        return self._signature.tensors

    @property
    def _signature(self) -> Signature:
        raise NotImplementedError

    @property
    def _in_place(self) -> frozenset[str]:
        """The inputs that may be the very memory of an output."""
        return frozenset()

    @property
    def _example_sizes(self) -> Mapping[str, int]:
        """Run-time sizes that the arguments of `like` are a fair guide to. "groups" is their number."""
        return {}

    def _generalizations(self) -> Iterator[tuple[Op, int]]:
        """Ops with run-time sizes that would serve this call too, each with its patience: how many eager calls that
        differ only in those sizes get kernels of their own."""
        return iter(())

    def _check_values(self, tensors: Mapping[str, Any]) -> None:
        """Refuse inputs for what they hold. Only those that are on the host, as numpy arrays, can be looked at."""

    def __repr__(self) -> str:
        inputs = ", ".join(f"{p.name}: {p.type}" for p in self._signature.inputs)
        return f"{type(self).__name__}({inputs}) -> {', '.join(str(p.type) for p in self._signature.outputs)}"


@dataclass(frozen=True, repr=False)
class Product(Op):
    _a: Operand
    _b: Operand
    _extras: tuple[TensorType | DType, ...]
    _epilogue: Function
    _out: TensorType
    _accumulate: bool

    _NAMES: ClassVar[tuple[str, ...]] = ("a", "b")

    @property
    def _accumulator(self) -> DType:
        return accumulator_for(self._a.dtype, self._b.dtype)

    @property
    def _factors(self) -> tuple[Operand, ...]:
        """A, and each B that it is multiplied by. The epilogue takes the sums of each product."""
        return self._a, self._b

    @property
    def _signature(self) -> Signature:
        return Signature(
            (
                *parameters_of(self._NAMES, self._factors),
                *(Parameter(f"d{i}", extra) for i, extra in enumerate(self._extras)),
                Parameter("out", self._out, Role.ACCUMULATE if self._accumulate else Role.OUTPUT),
            )
        )

    @property
    def _typed_tensors(self) -> list[Parameter]:
        owners = zip(self._factors, self._split(self._signature.parameters), strict=False)
        exempt = [p for x, own in owners if isinstance(x, Quantized) for p in own]
        return [p for p in self._signature.tensors if p not in exempt]

    @property
    def _in_place(self) -> frozenset[str]:
        return frozenset(p.name for p in self._split(self._signature.inputs)[-1])

    def _trace_epilogue(self, epilogue: Epilogue) -> Function:
        """What `_epilogue` would be, had this op been given that one."""
        return _traced(epilogue, self._accumulator, self._extras, len(self._factors) - 1)

    def _split(self, inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """A kernel's inputs as those of each factor, and the extras."""
        return by_operand(self._factors, inputs)

    @property
    def _axes(self) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
        """Labels for the axes of A, B and the result, as in einsum. That of any other kind of axis is empty."""
        raise NotImplementedError

    @property
    def _summed_axes(self) -> list[int]:
        """The axes of B that the sums run over, a window's first."""
        raise NotImplementedError

    def _product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The op's sums of products in numpy, before the epilogue. The labelled axes may be cut short."""
        raise NotImplementedError

    def _terms(self, a_shape: Sequence[int]) -> int:
        """The most products that one of those sums has."""
        raise NotImplementedError

    def _against_output(self, extra: np.ndarray) -> np.ndarray:
        """An extra operand, shaped so that numpy broadcasts it as the op does."""
        return extra


def parameters_of(names: Sequence[str], operands: Sequence[Operand]) -> list[Parameter]:
    named = zip(names, operands, strict=True)
    return [Parameter(f"{name}{i or ''}", x) for name, operand in named for i, x in enumerate(operand.inputs)]


def by_operand(operands: Sequence[Operand], inputs: Sequence[Any]) -> list[Sequence[Any]]:
    """The inputs of each operand, and then the rest."""
    ends = list(itertools.accumulate((len(x.inputs) for x in operands), initial=0))
    return [*(inputs[start:end] for start, end in itertools.pairwise(ends)), inputs[ends[-1] :]]


def _traced(epilogue: Epilogue, accumulator: DType, extras: Sequence[TensorType | DType], products: int) -> Function:
    return trace(epilogue, [*[accumulator] * products, *map(element_type, extras)], accumulator, "epilogue")


def common_fields(
    a: Operand,
    b: Operand,
    extras: Sequence[Any],
    epilogue: Epilogue,
    shape: Sequence[int],
    out: Any,
    out_dtype: Any,
    accumulate: bool,
    order: Sequence[int] | None = None,
    products: int = 1,
) -> tuple[Operand, Operand, tuple[TensorType | DType, ...], Function, TensorType, bool]:
    """The fields of `Product`, for a result of `shape` whose axes lie in memory in `order`."""
    accumulate, accumulator = as_flag(accumulate, "accumulate"), accumulator_for(a.dtype, b.dtype)
    extra_types = tuple(argument_type(x, f"d{i}", accumulator) for i, x in enumerate(extras))
    function = _traced(epilogue, accumulator, extra_types, products)
    wider = a.dtype if a.dtype.holds(b.dtype) else b.dtype if b.dtype.holds(a.dtype) else f32
    result = output_type(out, out_dtype, result_type(a, b) or wider, shape, order)
    if accumulate and out is None:
        raise OperandError("accumulate=True adds into out=, which is missing. Pass the tensor to add into.")
    if accumulate and result.dtype.size == 1:
        raise OperandError(f"no chip adds {result.dtype} atomically. Accumulate into f16, bf16, f32, f64 or i32.")
    return a, b, extra_types, function, result, accumulate
