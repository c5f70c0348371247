"""The VOP3P encoding: two operations in one instruction, mixed precision, and dot products."""

from dataclasses import replace

import numpy as np

from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa import floating, integer  # noqa: F401 (they fill OPS)
from ck_mlir.emulator.isa.float_mode import evaluator
from ck_mlir.emulator.isa.numerics import Array, clamp_unit, elements, fma, pack
from ck_mlir.emulator.isa.operands import TYPES, Reader, reader, to_bits, write_bits, writer
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.isa.valu import OPS, clamped, define, field_reader, field_writer
from ck_mlir.emulator.syntax import Operand, Statement
from ck_mlir.emulator.waves import Waves


def _half_reader(operand: Operand, type_name: str, high: int, negated: int = 0) -> Reader:
    """Reads one of the two values in an operand. A constant fills only the low 32 bits."""
    if TYPES[type_name].itemsize == 2:
        return field_reader(replace(operand, neg=bool(negated)), type_name, "WORD_1" if high else None)
    half = operand.part(high) if operand.file else Operand() if high else operand
    return reader(replace(half, neg=bool(negated)), type_name)


@instruction("v_pk_mov_b32")
def _move(statement: Statement) -> Run:
    destination, *sources = statement.operands
    statement.ignore("op_sel_hi")
    low, high = (_half_reader(s, "b32", h) for s, h in zip(sources, statement.per_operand("op_sel"), strict=False))
    return lambda waves: write_bits(waves, destination, pack(low(waves), high(waves)))


@instruction(r"v_pk_(\w+)")
def _two_at_once(statement: Statement, name: str) -> Run:
    if name not in OPS:
        raise Unsupported("instruction")
    op = OPS[name]
    destination, *sources = statement.operands
    sources += [destination] * ("dst" in op.sources)
    (result,) = op.results
    types = [result if kind == "dst" else kind for kind in op.sources]
    function = clamped(op) if statement.flag("clamp") else op.function
    halves = [
        [_half_reader(*source) for source in zip(sources, types, select, negate, strict=False)]
        for select, negate in (
            (statement.per_operand("op_sel"), statement.per_operand("neg_lo")),
            (statement.per_operand("op_sel_hi", default=1), statement.per_operand("neg_hi")),
        )
    ]
    evaluators = [evaluator(statement, function, readers, result) for readers in halves]

    def run(waves: Waves) -> None:
        values = (np.asarray(evaluate(waves)) for evaluate in evaluators)
        write_bits(waves, destination, pack(*(to_bits(value, result) for value in values)))

    return run


@instruction("v_(?:fma|mad)_mix(_f32|lo_f16|hi_f16)")
def _mixed_fma(statement: Statement, result: str) -> Run:
    """An f32 FMA in which `op_sel_hi` marks the sources that are f16, and `op_sel` their halves."""
    destination, *sources = statement.operands
    readers = []
    selections = zip(sources, statement.per_operand("op_sel_hi"), statement.per_operand("op_sel"), strict=False)
    for position, (source, narrow, high) in enumerate(selections, start=1):
        readers.append(field_reader(source, "f16", "WORD_1" if high else None) if narrow else reader(source, "f32"))
        if narrow:
            statement.use_half(position, high)
    clamps = statement.flag("clamp")
    if result == "_f32":
        write = writer(destination, "f32")
    else:
        statement.use_half(0, int(result == "hi_f16"))
        write = field_writer(destination, "f16", "WORD_1" if result == "hi_f16" else "WORD_0", "UNUSED_PRESERVE")
    evaluate = evaluator(statement, fma, readers, "f32")

    def run(waves: Waves) -> None:
        value = evaluate(waves).astype(np.float32)
        write(waves, clamp_unit(value) if clamps else value)

    return run


def _define_dot(count: int, total: str, element: str, dtype: np.dtype) -> None:
    wide = np.float64 if total == "f32" else np.int64

    def dot(a: Array, b: Array, c: Array) -> Array:
        a, b = (elements(x.astype(np.uint32, copy=False), dtype).astype(wide) for x in (a, b))
        return (a * b).sum(axis=-1) + c

    source = f"pk_{element}" if total == "f32" else "b32"
    define(f"dot{count}_{total}_{element}", f"{source} {source} {total} -> {total}", dot, saturates=True)
    define(f"dot{count}c_{total}_{element}", f"{source} {source} dst -> {total}", dot)


for _total, _element in (("f32", "f16"), ("f32", "bf16"), ("i32", "i16"), ("u32", "u16")):
    _define_dot(2, _total, _element, TYPES[_element])
_define_dot(4, "i32", "i8", np.dtype(np.int8))
_define_dot(4, "u32", "u8", np.dtype(np.uint8))
