"""A call's arguments as constants and a list of tensors, with guards on the constants. torch traces this code."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import (
    ConstantVariable,
    NestedUserFunctionVariable,
    TupleVariable,
    UserDefinedObjectVariable,
)
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ck_mlir.ops.gemm import RowReduction
from ck_mlir.ops.operands import Elementwise
from ck_mlir.ops.quantized import Packed, Packing, Scaled
from ck_mlir.pipelines.schedule import Schedule, StreamK

Form = tuple[Any, ...]  # a kind, and then its parts

_DEEPEST = 8  # functions that hold functions
# A compiled function may make these. Each is made again from its fields.
_RECORDS = {
    kind: tuple(kind.__dataclass_fields__)
    for kind in (Scaled, Packed, Packing, Elementwise, RowReduction, Schedule, StreamK)
}

kept: dict[str, Any] = {}


def keep(value: Any) -> str:
    """A name for an object, which torch then guards by its identity."""
    name = None
    comptime(_name_object)
    return name or _name(value)


def _name_object(context: Any) -> None:
    """torch 2.11 gives no object of a user's class to a function whose result is constant."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if isinstance(own := frame.symbolic_locals["value"].realize(), UserDefinedObjectVariable) and own.source:
        install_guard(own.make_guard(GuardBuilder.ID_MATCH))
        frame.symbolic_locals["name"] = ConstantVariable.create(_name(own.value))


@torch.compiler.assume_constant_result
def _name(value: Any) -> str:
    kept[name := str(id(value))] = value
    return name


def form_of(value: Any, tensors: list[Any]) -> Form:
    """The tensors in it are added to the list."""
    if isinstance(value, Tensor | np.ndarray):
        tensors.append(value)
        return ("tensor",)
    if isinstance(value, tuple | list):
        return ("list" if isinstance(value, list) else "tuple", *[form_of(x, tensors) for x in value])
    if type(value) in _RECORDS:
        return (type(value), *[form_of(getattr(value, name), tensors) for name in _RECORDS[type(value)]])
    if isinstance(value, functools.partial):
        return "partial", *[form_of(x, tensors) for x in (value.func, value.args, list(value.keywords.items()))]
    if value is None or isinstance(value, str | bool | int | float):
        return "constant", guard_scalar(value) if isinstance(value, int | float) else value
    if isinstance(value, FunctionType) and (parts := _parts_if_nested(value)):
        code, cells, defaults, keywords = parts
        return "function", *[form_of(x, tensors) for x in (code, cells, defaults, list((keywords or {}).items()))]
    guard(value)
    return "kept", keep(value)


def filled(form: Form, tensors: Iterator[Any]) -> Any:
    kind, *parts = form
    if kind == "tensor":
        return next(tensors)
    if kind in ("constant", "kept"):
        return parts[0] if kind == "constant" else kept[parts[0]]
    values = [filled(x, tensors) for x in parts]
    if kind == "partial":
        return functools.partial(values[0], *values[1], **dict(values[2]))
    if kind == "function":
        code, names = kept[values[0]]
        function = FunctionType(code, names, None, values[2], tuple(map(CellType, values[1])))
        function.__kwdefaults__ = dict(values[3])
        return function
    if kind in ("list", "tuple"):
        return values if kind == "list" else tuple(values)
    return kind(**dict(zip(_RECORDS[kind], values, strict=True)))


def guard(value: Any, depth: int = 0) -> None:
    """By itself torch tells functions apart only by their code, and would keep the values that the first one held."""
    held: Any = ()
    if isinstance(value, FunctionType) and value.__globals__["__name__"] == "ck_mlir.api.formulas":
        held = [value.__wrapped__]  # type: ignore[attr-defined]
    elif isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        held = (*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    elif isinstance(value, functools.partial):
        held = (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, tuple | list):
        held = value
    elif isinstance(value, int | float):
        guard_scalar(value)
    elif isinstance(value, dict):
        held = value.values()
    elif value is not None:
        keep(value)
    for x in held if depth < _DEEPEST else ():
        guard(x, depth + 1)


def _parts_if_nested(function: Any) -> Any:
    """Of a function that the compiled one defines: its code and globals, its cells, and its two kinds of default."""
    parts = None
    comptime(_find_parts)
    return parts


def _find_parts(context: Any) -> None:
    """torch keeps such a function's closure to itself, so this sets a variable of the frame that it is tracing."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if isinstance(own := frame.symbolic_locals["function"], NestedUserFunctionVariable):
        cells = [frame.output.side_effects.load_cell(x) for x in (own.closure.items if own.closure else ())]
        code = ConstantVariable.create(_name((own.code.as_python_constant(), own.f_globals)))
        defaults = [x or ConstantVariable.create(None) for x in (own.defaults, own.kwdefaults)]
        frame.symbolic_locals["parts"] = TupleVariable([code, TupleVariable(cells), *defaults])
