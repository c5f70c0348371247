"""What all vector ALU instructions share: the e32, e64, SDWA and DPP encodings and their modifiers.

The family modules say only what an opcode computes, as rows for `define`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa import numerics
from ck_mlir.emulator.isa.dpp import Dpp, take_dpp
from ck_mlir.emulator.isa.float_mode import evaluator
from ck_mlir.emulator.isa.numerics import Array
from ck_mlir.emulator.isa.operands import (
    TYPES,
    Reader,
    Writer,
    as_type,
    bits_reader,
    reader,
    to_bits,
    write_bits,
    writer,
)
from ck_mlir.emulator.isa.registry import Run, register
from ck_mlir.emulator.syntax import Operand, Statement
from ck_mlir.emulator.waves import Waves


@dataclass(frozen=True)
class Op:
    """What an opcode computes.

    A signature such as "f32 f32 -> f32" lists the types of the sources and results in operand order.
    "mask" is a bit per lane. Three names stand for no operand: the sources "dst" (the old result)
    and "vcc", and the result "exec". With several results, the function returns a tuple.
    """

    signature: str
    function: Callable[..., Array | tuple[Array, ...]]
    saturates: bool = False  # Whether an integer result honours `clamp`.
    keeps_half: bool = False  # Whether a 16-bit result leaves the register's other half alone.

    @functools.cached_property
    def sources(self) -> list[str]:
        return self.signature.partition("->")[0].split()

    @functools.cached_property
    def results(self) -> list[str]:
        return self.signature.partition("->")[2].split()


OPS: dict[str, Op] = {}


def define(
    name: str,
    signature: str,
    function: Callable[..., Array | tuple[Array, ...]],
    over: str = "T",
    *,
    saturates: bool = False,
    keeps_half: bool = False,
) -> None:
    """Register `v_<name>`, once for each type that `over` gives to T."""
    for t in over.split():
        op = OPS[name.replace("T", t)] = Op(signature.replace("T", t), function, saturates, keeps_half)
        register(f"v_{name.replace('T', t)}", functools.partial(build, op=op))


def build(statement: Statement, op: Op, op_sel: list[int] | None = None) -> Run:
    """`op_sel` has a bit for each source and then the result; it picks the high half of a 16-bit one."""
    explicit_results = sum(kind != "exec" for kind in op.results)
    destinations = [*statement.operands[:explicit_results], statement.exec]
    op_sel = op_sel or statement.per_operand("op_sel")
    dpp = take_dpp(statement)
    readers = _readers(statement, op, statement.operands[explicit_results:], op_sel)
    function = clamped(op) if statement.flag("clamp") else op.function
    if dpp:
        readers[0] = dpp.permuted(readers[0])
    write = _writer(statement, op, destinations[0], op_sel[-1], dpp)
    evaluate = evaluator(statement, function, readers, op.results[0])
    if len(op.results) == 1:
        return lambda waves: write(waves, evaluate(waves))
    writers = [write, writer(destinations[1], "mask")]

    def run(waves: Waves) -> None:
        for write, value in zip(writers, evaluate(waves), strict=True):
            write(waves, value)

    return run


def clamped(op: Op) -> Callable[..., Array]:
    """An op's function under `clamp`: floats stay within [0, 1], and integers within their type."""
    dtype = TYPES.get(op.results[0])
    if dtype is not None and dtype.kind == "f" and len(op.results) == 1:
        return lambda *values: numerics.clamp_unit(np.asarray(op.function(*values)))
    if dtype is not None and op.saturates:
        return lambda *values: numerics.saturate(np.asarray(op.function(*(v.astype(np.int64) for v in values))), dtype)
    raise Unsupported("modifier clamp")


def _readers(statement: Statement, op: Op, operands: list[Operand], op_sel: list[int]) -> list[Reader]:
    readers = []
    explicit = enumerate(operands)
    for kind in op.sources:
        if kind == "dst":
            readers.append(reader(statement.operands[0], op.results[0]))
        elif kind == "vcc":
            readers.append(reader(statement.vcc, "mask"))
        else:
            position, operand = next(explicit)
            field = statement.take(f"src{position}_sel")
            if op_sel[position] and operand.half is None:  # A named half only repeats `op_sel`.
                if TYPES[kind].itemsize != 2:
                    raise Unsupported("modifier op_sel")
                field = "WORD_1"
            readers.append(field_reader(operand, kind, field))
    return readers


# SDWA's parts of a register: the first bit, and the number of bits.
_FIELDS = {
    "DWORD": (0, 32),
    **{f"WORD_{i}": (16 * i, 16) for i in range(2)},
    **{f"BYTE_{i}": (8 * i, 8) for i in range(4)},
}


def field_reader(operand: Operand, type_name: str, field: str | None) -> Reader:
    """Reads a part of an operand, extended as its `sext` says."""
    if field in (None, "DWORD"):
        return reader(operand, type_name)
    first, count = _FIELDS[field]
    read, extended = bits_reader(operand, type_name), np.int32 if operand.sext else np.uint32

    def read_field(waves: Waves) -> Array:
        return ((read(waves) << 32 - first - count).view(extended) >> 32 - count).view(np.uint32)

    return as_type(read_field, operand, type_name)


def _writer(statement: Statement, op: Op, destination: Operand, high: int, dpp: Dpp | None) -> Writer:
    kind = op.results[0]
    if kind == "mask":
        if dpp and not (dpp.zero_fills and dpp.enabled.all()):
            raise Unsupported("DPP comparison in which lanes sit out")
        return writer(destination, kind)
    field, unused = statement.take("dst_sel") or "DWORD", statement.take("dst_unused")
    if destination.half is None and (op.keeps_half or high):  # A named half is written as such.
        if TYPES[kind].itemsize == 2:
            field, unused = f"WORD_{high}", "UNUSED_PRESERVE" if op.keeps_half else "UNUSED_PAD"
        elif high:
            raise Unsupported("modifier op_sel")
    if dpp:
        return lambda waves, value: write_bits(waves, destination, to_bits(value, kind), dpp.written(waves))
    return writer(destination, kind) if field == "DWORD" else field_writer(destination, kind, field, unused)


def field_writer(destination: Operand, type_name: str, field: str, unused: str | None) -> Writer:
    """Writes a part of a register, and pads, sign-extends or preserves the rest."""
    first, count = _FIELDS[field]
    extended = np.int32 if unused == "UNUSED_SEXT" else np.uint32
    others = np.uint32(~((1 << count) - 1 << first) & 0xFFFFFFFF)
    read_old = bits_reader(destination)

    def write(waves: Waves, value: Array) -> None:
        topmost = to_bits(value, type_name).astype(np.uint32) << 32 - count
        bits = (topmost.view(extended) >> 32 - count - first).view(np.uint32)
        write_bits(waves, destination, bits | read_old(waves) & others if unused == "UNUSED_PRESERVE" else bits)

    return write
