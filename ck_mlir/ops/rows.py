"""What the formulas of reductions, norms and pooling share: checks of their arguments, and the epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ck_mlir.arguments import refuse
from ck_mlir.dtypes import DType, i32, i64
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Epilogue
from ck_mlir.tracing import Traced, apply_elementwise, promotion
from ck_mlir.tracing.steps import Shape

# The layouts of an image, each with its channel axis.
CHANNEL_AXES = {"NC": 1} | {
    layout: layout.index("C") for image in ("W", "HW", "DHW") for layout in (f"NC{image}", f"N{image}C")
}


def check_tensor(value: Any, name: str, shape: Shape | None = None, whose: str = "") -> None:
    """`whose` says where `shape` comes from."""
    if not isinstance(value, Traced) or (value.is_weak and not value.lengths):
        given = "a number" if isinstance(value, Traced) else repr(value)[:60]
        raise OperandError(f"{name} is {given}, but must be a tensor. Pass options by keyword.")
    if shape is not None and not has_shape(value, shape):
        raise OperandError(f"{name} has shape {value.lengths}. Pass one of shape {shape}, {whose}.")


def has_shape(x: Traced, shape: Shape) -> bool:
    return x.ndim == len(shape) and all(map(x.tape.are_equal, x.lengths, shape))


def check_floats(value: Any, name: str, shape: Shape | None = None, whose: str = "") -> None:
    check_tensor(value, name, shape, whose)
    if not value.nominal.is_float:
        raise OperandError(f"{name} is {value.nominal}, but must be floating point. Convert it first.")


def check_indices(value: Any, shape: Shape | None = None) -> None:
    check_tensor(value, "indices", shape, "as dy has")
    if value.nominal not in (i32, i64):
        raise OperandError(f"indices is {value.nominal}, but must be i32 or i64, as the forward pass returns it.")


def check_choice(value: Any, name: str, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        refuse(value, name, f"one of {', '.join(map(repr, choices))}")


def channel_axis(layout: Any, x: Traced) -> int:
    """With no layout, channels come second, as in torch."""
    if layout is not None:
        check_choice(layout, "layout", list(CHANNEL_AXES))
    if x.ndim < 2 if layout is None else x.ndim != len(layout):
        wanted = "a batch axis and a channel axis" if layout is None else f"the {len(layout)} axes of {layout}"
        raise OperandError(f"the input has shape {x.lengths}, but needs {wanted}. Check layout=, or add an axis.")
    return 1 if layout is None else CHANNEL_AXES[layout]


def finish(value: Traced, dtype: DType, epilogue: Epilogue, extras: Sequence[Any]) -> Traced:
    """An op's first result: the epilogue of `value`, to be rounded to `dtype`."""
    check_extras(extras, epilogue, value.lengths)
    if epilogue is None:
        return value.typed(dtype)
    accumulator = promotion.working(promotion.common([value.nominal, i32]))
    result = apply_elementwise(epilogue, [value, *extras], accumulator, "epilogue")
    return result.tape.rearrange("broadcast", result, shape=value.lengths).typed(dtype)


def check_extras(extras: Sequence[Any], epilogue: Epilogue, shape: Shape) -> None:
    if epilogue is None and extras:
        raise OperandError(f"there are {len(extras)} extra operands but no epilogue. Pass options by keyword.")
    for i, extra in enumerate(extras):
        if not isinstance(extra, Traced):
            refuse(extra, f"extra operand {i}", "a tensor or a number")
        pairs = zip(reversed(extra.lengths), reversed(shape), strict=False)
        if extra.ndim > len(shape) or not all(extra.tape.are_equal(n, full) or n == 1 for n, full in pairs):
            raise OperandError(
                f"extra operand {i} has shape {extra.lengths}, which does not broadcast to the result's {shape}. "
                "Counted from the last, each axis must match or be 1."
            )


def results(*values: Traced) -> Traced | tuple[Traced, ...]:
    return values if len(values) > 1 else values[0]
