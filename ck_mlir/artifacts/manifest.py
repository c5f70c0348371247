"""A program as plain data, from which any host can launch its kernels. docs/export.md describes the fields."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ck_mlir import symbolic
from ck_mlir.dtypes import as_dtype
from ck_mlir.pipelines.program import GROUPS, TILES, Dispatch, Entry, Program
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.signature import Parameter, Role, Signature, TensorType
from ck_mlir.symbolic import Index
from ck_mlir.targets import Mma, Target, as_target

_OPERATORS: dict[type[ast.operator], Callable[[Index, Index], Index]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitXor: operator.xor,
}
_FUNCTIONS = {"min": symbolic.minimum, "max": symbolic.maximum}


def describe(program: Program) -> dict[str, Any]:
    signature = program.signature
    return {
        "target": program.target.name,
        "schedule": str(program.schedule),
        "note": program.note,
        "grouped": signature.grouped,
        "parameters": [_describe_parameter(p) for p in signature],
        "sizes": signature.symbols,
        "max_dynamic_bytes": program.max_dynamic_bytes,
        "entries": [_describe_entry(program, entry) for entry in program.entries],
    }


def restore(fields: Mapping[str, Any]) -> Program:
    """A program that can be run, though it has lost its MLIR."""
    return Program(
        Signature(tuple(map(_restore_parameter, fields["parameters"])), fields["grouped"]),
        as_target(fields["target"]),
        Schedule.parse(fields["schedule"]),
        stages={},
        flags=(),
        entries=tuple(map(_restore_entry, fields["entries"])),
        note=fields["note"],
        max_dynamic_bytes=fields["max_dynamic_bytes"],
    )


def dynamic_lds_bytes(dispatch: Dispatch, target: Target) -> int:
    """What a launch must ask for. An HSACO states its kernels' LDS itself, and PTX does not."""
    return 0 if target.is_amd else dispatch.lds_bytes


def _describe_parameter(parameter: Parameter) -> dict[str, Any]:
    fields = {"name": parameter.name, "role": parameter.role.value, "dtype": parameter.dtype.name}
    if not isinstance(tensor := parameter.type, TensorType):
        return fields
    return {**fields, "shape": tensor.shape, "strides": tensor.strides, "offset": tensor.offset}


def _restore_parameter(fields: Mapping[str, Any]) -> Parameter:
    name, dtype, role = fields["name"], as_dtype(fields["dtype"]), Role(fields["role"])
    if "shape" not in fields:
        return Parameter(name, dtype, role)
    return Parameter(name, TensorType(dtype, tuple(fields["shape"]), tuple(fields["strides"]), fields["offset"]), role)


def _describe_entry(program: Program, entry: Entry) -> dict[str, Any]:
    arguments, offset = [], 0
    for kind, name, size, more in _arguments(program.signature, entry):
        arguments.append({"offset": offset, "bytes": size, "kind": kind, "name": name, **more})
        offset += size
    launches = [
        {
            "symbol": x.symbol,
            "grid": [_text(x.grid), 1, 1],
            "block": [x.threads, 1, 1],
            "lds_bytes": x.lds_bytes,
            "dynamic_lds_bytes": dynamic_lds_bytes(x, program.target),
            "mma": x.mma and {**vars(x.mma), "a": x.mma.a.name, "b": x.mma.b.name},
            "arguments": arguments,
        }
        for x in entry.dispatches
    ]
    return {
        "function": entry.function,
        "multiples": dict(entry.multiples),
        "counters": list(map(_text, entry.counters)),
        "group_tiles": None if entry.group_tiles is None else _text(entry.group_tiles),
        "workspaces": [{"name": f"workspace{i}", "bytes": _text(size)} for i, size in enumerate(entry.workspaces)],
        "launches": launches if program.schedule.pipeline == "tiled" else None,
    }


def _arguments(signature: Signature, entry: Entry) -> Iterator[tuple[str, str, int, dict[str, int]]]:
    """What every kernel of the entry takes: pointers, then 32-bit words."""
    if signature.grouped:
        yield "table", "table", 8, {}
    else:
        yield from (("tensor", p.name, 8, {}) for p in signature.tensors)
    yield from (("workspace", f"workspace{i}", 8, {}) for i in range(len(entry.workspaces)))
    for scalar in () if signature.grouped else signature.scalars:
        yield from (("scalar", scalar.name, 4, {"word": i}) for i in range(-(-scalar.dtype.size // 4)))
    yield from (("size", name, 4, {}) for name in ((GROUPS, TILES) if signature.grouped else signature.symbols))


def _restore_entry(fields: Mapping[str, Any]) -> Entry:
    def mma(x: Mapping[str, Any] | None) -> Mma | None:
        return Mma(x["m"], x["n"], x["k"], as_dtype(x["a"]), as_dtype(x["b"]), x["cycles"]) if x else None

    return Entry(
        fields["function"],
        fields["multiples"],
        tuple(_index(x["bytes"]) for x in fields["workspaces"]),
        tuple(
            Dispatch(x["symbol"], _index(x["grid"][0]), x["block"][0], x["lds_bytes"], mma(x["mma"]))
            for x in fields["launches"] or ()
        ),
        None if fields["group_tiles"] is None else _index(fields["group_tiles"]),
        tuple(map(_index, fields["counters"])),
    )


def _text(value: Index) -> int | str:
    return int(value) if value.is_constant else value.text


def _index(text: int | str) -> Index:
    """Read an expression without running it."""

    def read(node: ast.expr) -> Index:
        match node:
            case ast.Constant(value=int(value)):
                return symbolic.index(value)
            case ast.Name(id=name):
                return symbolic.index(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return read(operand) * -1
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.Call(func=ast.Name(id=name), args=[left, right], keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](read(left), read(right))
        raise ValueError(f"{ast.unparse(node)!r} is not an integer expression")

    return read(ast.parse(str(text), mode="eval").body)
