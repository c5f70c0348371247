"""A program as plain data, from which any host can launch its kernels. docs/export.md describes the fields."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ck_mlir.artifacts import expressions
from ck_mlir.dtypes import as_dtype
from ck_mlir.pipelines.program import (
    GROUPS,
    POINTER_BYTES,
    TILES,
    WORD_BYTES,
    Argument,
    Dispatch,
    Entry,
    Kind,
    Limit,
    Program,
    Workload,
)
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.signature import Extent, Parameter, Role, Signature, SizePromise, TensorType, checked_promises
from ck_mlir.symbolic import Index
from ck_mlir.targets import Mma, Target, as_target, resized

Fields = Mapping[str, Any]


def describe(program: Program) -> Fields:
    writer = _Writer(program)
    return {
        "target": program.target.name,
        "product": program.target.product or None,
        "compute_units": program.target.compute_units,
        "schedule": str(program.schedule),
        "note": program.note,
        "grouped": program.signature.grouped,
        "parameters": list(map(writer.parameter, program.signature)),
        "sizes": list(map(writer.size, program.signature.symbols)),
        "promises": list(map(writer.promise, program.signature.promises)),
        "max_dynamic_bytes": program.max_dynamic_bytes,
        "entries": list(map(writer.entry, program.entries)),
    }


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program, self._names = program, expressions.plain_names(program.signature.symbols)

    def size(self, extent: Extent) -> Extent:
        return self._names.get(extent, extent) if isinstance(extent, str) else extent

    def promise(self, promise: SizePromise) -> Fields:
        renamed = replace(promise, factors=tuple(self._names[name] for name in promise.factors))
        return {"name": self._names[promise.name], **renamed.stated}

    def parameter(self, parameter: Parameter) -> Fields:
        fields = {"name": parameter.name, "role": parameter.role.value, "dtype": parameter.dtype.name}
        if not isinstance(tensor := parameter.type, TensorType):
            return fields
        shape, strides = list(map(self.size, tensor.shape)), list(map(self.size, tensor.strides))
        return {**fields, "shape": shape, "strides": strides, "offset": self.size(tensor.offset)}

    def entry(self, entry: Entry) -> Fields:
        is_ours = self._program.schedule.pipeline == "tiled"
        return {
            "function": entry.function,
            "arguments": list(map(self._argument, entry.arguments)),
            "multiples": {self.size(name): unit for name, unit in entry.multiples.items()},
            "regions": [list(map(self._limit, region)) for region in entry.regions],
            "schedule": entry.schedule and str(entry.schedule),
            "counters": list(map(self._number, entry.counters)),
            "group_tiles": None if entry.group_tiles is None else self._number(entry.group_tiles),
            "table": list(map(self._argument, entry.columns)) or None,
            "workspaces": [{"name": name, "bytes": self._number(x)} for name, x in entry.workspace_bytes.items()],
            "launches": [self._launch(x, entry.arguments) for x in entry.dispatches] if is_ours else None,
        }

    def _limit(self, limit: Limit) -> Fields:
        return {"measure": self._number(limit.measure), "least": limit.least, "most": limit.most}

    def _launch(self, dispatch: Dispatch, arguments: Sequence[Argument]) -> Fields:
        mma, workload = dispatch.mma, dispatch.workload
        return {
            "symbol": dispatch.symbol,
            "grid": [*map(self._number, dispatch.grid_xy), 1],
            "block": [dispatch.threads, 1, 1],
            "lds_bytes": dispatch.lds_bytes,
            "dynamic_lds_bytes": dispatch.dynamic_lds_bytes(self._program.target),
            "workgroups": self._number(dispatch.grid),
            "grid_width": dispatch.grid_width,
            "mma": mma and {"m": mma.m, "n": mma.n, "k": mma.k, "a": mma.a.name, "b": mma.b.name, "cycles": mma.cycles},
            "workload": workload and {name: self._number(x) for name, x in workload._asdict().items()},
            "arguments": list(self._kernel_parameters(arguments)),
        }

    def _kernel_parameters(self, arguments: Sequence[Argument]) -> Iterator[Fields]:
        offset = 0
        for argument in arguments:
            size = POINTER_BYTES if argument.is_pointer else WORD_BYTES
            for word in range(argument.words or 1):
                fields = {"offset": offset, "bytes": size, "kind": argument.kind.value, "name": self._name(argument)}
                yield {**fields, "word": word} if argument.kind is Kind.SCALAR else fields
                offset += size

    def _argument(self, argument: Argument) -> Fields:
        return {"kind": argument.kind.value, "name": self._name(argument), "words": argument.words}

    def _name(self, argument: Argument) -> Extent:
        return self.size(argument.name) if argument.kind is Kind.SIZE else argument.name

    def _number(self, value: Index) -> int | str:
        return expressions.write(value, self._names)


def restore(fields: Fields) -> Program:
    """A program that can be run, though it has lost its MLIR."""
    signature = Signature(tuple(map(_restore_parameter, fields["parameters"])), fields["grouped"])
    promises = [SizePromise(**{**x, "factors": tuple(x.get("factors", ()))}) for x in fields["promises"]]
    signature = replace(signature, promises=checked_promises(promises, signature.symbols))
    target = resized(as_target(fields.get("product") or fields["target"]), fields["compute_units"])
    return Program(
        signature,
        target,
        Schedule.parse(fields["schedule"]),
        stages={},
        flags=(),
        entries=tuple(_restore_entry(x, [*signature.symbols, GROUPS, TILES], target) for x in fields["entries"]),
        note=fields["note"],
        max_dynamic_bytes=fields["max_dynamic_bytes"],
    )


def _restore_parameter(fields: Fields) -> Parameter:
    name, dtype, role = fields["name"], as_dtype(fields["dtype"]), Role(fields["role"])
    if "shape" not in fields:
        return Parameter(name, dtype, role)
    return Parameter(name, TensorType(dtype, tuple(fields["shape"]), tuple(fields["strides"]), fields["offset"]), role)


def _restore_mma(fields: Fields, target: Target) -> Mma:
    """The manifest leaves out its layout in the registers, which the target knows."""
    saved = Mma(fields["m"], fields["n"], fields["k"], as_dtype(fields["a"]), as_dtype(fields["b"]), fields["cycles"])
    return next((x for x in target.mmas if replace(saved, run=x.run, copies=x.copies) == x), saved)


def _restore_entry(fields: Fields, sizes: Sequence[str], target: Target) -> Entry:
    number = functools.partial(expressions.read, names=sizes)

    def arguments(listed: Sequence[Fields]) -> tuple[Argument, ...]:
        return tuple(Argument(Kind(x["kind"]), x["name"], x["words"]) for x in listed)

    def limit(bounds: Fields) -> Limit:
        most = None if bounds["most"] is None else int(bounds["most"])
        return Limit(number(bounds["measure"]), int(bounds["least"]), most)

    def dispatch(launch: Fields) -> Dispatch:
        mma, workload = launch["mma"], launch["workload"]
        return Dispatch(
            launch["symbol"],
            number(launch["workgroups"]),
            launch["block"][0],
            launch["lds_bytes"],
            mma and _restore_mma(mma, target),
            workload and Workload(*(number(workload[name]) for name in Workload._fields)),
            launch["grid_width"],
        )

    return Entry(
        fields["function"],
        arguments(fields["arguments"]),
        fields["multiples"],
        tuple(number(x["bytes"]) for x in fields["workspaces"]),
        tuple(map(dispatch, fields["launches"] or ())),
        tuple(map(number, fields["counters"])),
        None if fields["group_tiles"] is None else number(fields["group_tiles"]),
        arguments(fields["table"] or ()),
        fields["schedule"] and Schedule.parse(fields["schedule"]),
        tuple(tuple(map(limit, region)) for region in fields["regions"]),
    )
