"""Two products of one A, which meet in the epilogue."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

from ck_mlir.epilogue import silu
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Epilogue
from ck_mlir.ops.gemm import Contraction, describe_product
from ck_mlir.ops.labels import loosened_operand, matmul_labels
from ck_mlir.ops.operands import Operand, element_type
from ck_mlir.ops.quantized import Quantized, describe_factors


def swiglu(gate: Any, up: Any) -> Any:
    return silu(gate) * up


@dataclass(frozen=True, repr=False)
class GatedGemm(Contraction):
    """`epilogue(x @ w_gate, x @ w_up, *extras)`."""

    _up: Operand

    _NAMES = ("x", "gate", "up")

    @classmethod
    def like(  # type: ignore[override]
        cls,
        x: Any,
        w_gate: Any,
        w_up: Any,
        *extras: Any,
        epilogue: Epilogue = swiglu,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.gated_gemm` runs. `dynamic` is as for `Gemm`."""
        (a, gate), (_, up) = describe_factors(x, w_gate, ("x", "w_gate")), describe_factors(x, w_up, ("x", "w_up"))
        if (own := _format(gate)) != _format(up):
            raise OperandError(f"w_gate is {own}, but w_up is {_format(up)}. Give them one shape and one format.")
        if epilogue is None:
            raise OperandError("a gated GEMM needs an epilogue of both products, such as lambda g, u: ck.silu(g) * u.")
        labels = matmul_labels(a, gate, ("x", "w_gate"))
        return describe_product(cls, a, gate, labels, extras, epilogue, out, out_dtype, False, dynamic, up)

    @property
    def _factors(self) -> tuple[Operand, ...]:
        return self._a, self._b, self._up

    def _left_to_run_time(self, letters: str) -> Self:
        op = super()._left_to_run_time(letters)
        return replace(op, _up=loosened_operand(self._up, self._NAMES[2], self._free_labels[1], letters))


def _format(weight: Operand) -> str:
    if not isinstance(weight, Quantized):
        return f"{weight.dtype}{list(weight.shape)}"
    parts = [
        f"{spread.packing.format} along axis {spread.packing.axis} in {dtype}" if spread.packing else str(dtype)
        for spread, dtype in zip(weight.spreads, map(element_type, weight.inputs), strict=True)
    ]
    parts += [f"blocks of {x.blocks}" for x in weight.spreads[1:2]] + [f"zero={weight.zero:g}"] * bool(weight.zero)
    parts += ["interleaved" for x in weight.spreads[:1] if x.packing and x.packing.interleaved]
    return f"{list(weight.shape)} of {', '.join(parts)}"
