"""The scalar ALU."""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ck_mlir.emulator.faults import Fault, first_lane
from ck_mlir.emulator.isa import numerics
from ck_mlir.emulator.isa.float_mode import evaluator
from ck_mlir.emulator.isa.numerics import Array
from ck_mlir.emulator.isa.operands import TYPES, bits_reader, reader, to_bits, write_bits, writer
from ck_mlir.emulator.isa.registry import Run, instruction, register
from ck_mlir.emulator.syntax import EXEC, M0, VCC, Operand, Statement
from ck_mlir.emulator.waves import Waves

Function = Callable[..., Array]
# Computes SCC from the exact result, the bits written, and the sources.
Condition = Callable[..., Array]


def _nonzero(exact: Array, bits: Array, *sources: Array) -> Array:
    return bits != 0


def _carry(exact: Array, bits: Array, *sources: Array) -> Array:
    return exact != bits


def _overflow(exact: Array, bits: Array, *sources: Array) -> Array:
    return exact != bits.view(np.int32)


def _immediate(operand: Operand, signed: bool) -> Operand:
    """The 16 bits that a SOPK instruction carries."""
    value = int(operand.value) & 0xFFFF
    return replace(operand, value=value - 0x10000 if signed and value & 0x8000 else value)


def define(name: str, signature: str, function: Function, scc: Condition | None = None, over: str = "T") -> None:
    """Register `s_<name>`, once for each type that `over` gives to T.

    Besides types, a source may be "scc", "dst" (the old result) or "k" (a signed 16-bit immediate).
    """
    for t in over.split():
        *sources, _, result = signature.replace("T", t).split()

        def build(statement: Statement, sources: list[str] = sources, result: str = result) -> Run:
            return _build(statement, sources, result, function, scc)

        register(f"s_{name.replace('T', t)}", build)


def _build(statement: Statement, sources: list[str], result: str, function: Function, scc: Condition | None) -> Run:
    destination, *explicit = statement.operands

    def source(kind: str) -> Callable[[Waves], Array]:
        if kind == "scc":
            return lambda waves: waves.scc
        if kind == "dst":
            return reader(destination, result)
        if kind == "k":
            return reader(_immediate(explicit.pop(0), signed=True), "i32")
        return reader(explicit.pop(0), kind)

    readers = [source(kind) for kind in sources]
    evaluate = evaluator(statement, function, readers, result)

    def run(waves: Waves) -> None:
        exact = evaluate(waves)
        bits = to_bits(exact, result)
        if scc:
            waves.set_scc(scc(exact, bits, *(read(waves) for read in readers)))
        write_bits(waves, destination, bits)

    return run


def _add(a: Array, b: Array, carry: Array | int = 0) -> Array:
    return a.astype(np.int64) + b + carry


def _subtract(a: Array, b: Array, borrow: Array | int = 0) -> Array:
    return a.astype(np.int64) - b - borrow


def _bit(index: Array, like: Array) -> Array:
    return numerics.shift_left(np.ones_like(like), index)


def _bit_mask(dtype: type) -> Function:
    last = 8 * np.dtype(dtype).itemsize - 1
    return lambda count, offset: numerics.shift_left(numerics.low_bits(count & last, np.dtype(dtype)), offset)


_BITS = "b32 b64"
_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}

define("mov_T", "T -> T", lambda a: a, over=_BITS)
define("movk_i32", "k -> i32", lambda k: k)
define("cmov_T", "scc T dst -> T", np.where, over=_BITS)
define("cmovk_i32", "scc k dst -> i32", np.where)
define("cselect_T", "scc T T -> T", np.where, over=_BITS)

define("add_u32", "u32 u32 -> u32", _add, _carry)
define("sub_u32", "u32 u32 -> u32", _subtract, _carry)
define("addc_u32", "u32 u32 scc -> u32", _add, _carry)
define("subb_u32", "u32 u32 scc -> u32", _subtract, _carry)
define("add_i32", "i32 i32 -> i32", _add, _overflow)
define("sub_i32", "i32 i32 -> i32", _subtract, _overflow)
define("addk_i32", "dst k -> i32", _add, _overflow)
for _n in (1, 2, 3, 4):
    define(f"lshl{_n}_add_u32", "u32 u32 -> u32", lambda a, b, n=_n: (a.astype(np.int64) << n) + b, _carry)
define("add_u64", "u64 u64 -> u64", operator.add)
define("sub_u64", "u64 u64 -> u64", operator.sub)
define("mul_u64", "u64 u64 -> u64", operator.mul)
define("mul_i32", "i32 i32 -> i32", operator.mul)
define("mulk_i32", "dst k -> i32", operator.mul)
define("mul_hi_T", "T T -> T", numerics.multiply_high, over="i32 u32")
define("min_T", "T T -> T", np.minimum, lambda _, __, a, b: a < b, over="i32 u32")
define("max_T", "T T -> T", np.maximum, lambda _, __, a, b: a >= b, over="i32 u32")
define("abs_i32", "i32 -> i32", np.abs, _nonzero)
define("absdiff_i32", "i32 i32 -> i32", lambda a, b: np.abs(a - b), _nonzero)
define("sext_i32_i8", "b32 -> i32", lambda a: a.astype(np.int8))
define("sext_i32_i16", "b32 -> i32", lambda a: a.astype(np.int16))

for _name, _function in _LOGIC.items():
    define(f"{_name}_T", "T T -> T", _function, _nonzero, over=_BITS)
define("not_T", "T -> T", operator.invert, _nonzero, over=_BITS)
define("lshl_T", "T u32 -> T", numerics.shift_left, _nonzero, over=_BITS)
define("lshr_T", "T u32 -> T", numerics.shift_right, _nonzero, over=_BITS)
define("ashr_T", "T u32 -> T", numerics.shift_right, _nonzero, over="i32 i64")
define("bfe_T", "T u32 -> T", lambda a, b: numerics.bit_field(a, b, b >> 16 & 127), _nonzero, "u32 i32 u64 i64")
define("bfm_b32", "u32 u32 -> b32", _bit_mask(np.uint32))
define("bfm_b64", "u32 u32 -> b64", _bit_mask(np.uint64))
define("brev_T", "T -> T", numerics.reverse_bits, over=_BITS)
define("bitset0_T", "dst u32 -> T", lambda old, index: old & ~_bit(index, old), over=_BITS)
define("bitset1_T", "dst u32 -> T", lambda old, index: old | _bit(index, old), over=_BITS)
define("bcnt0_i32_T", "T -> i32", lambda a: np.bitwise_count(~a), _nonzero, over=_BITS)
define("bcnt1_i32_T", "T -> i32", np.bitwise_count, _nonzero, over=_BITS)
define("ff0_i32_T", "T -> i32", lambda a: numerics.trailing_zeros(~a), over=_BITS)
define("ff1_i32_T", "T -> i32", numerics.trailing_zeros, over=_BITS)
define("flbit_i32_T", "T -> i32", numerics.leading_zeros, over=_BITS)
define("flbit_i32", "i32 -> i32", numerics.leading_sign_bits)
define("flbit_i32_i64", "i64 -> i32", numerics.leading_sign_bits)
define("pack_ll_b32_b16", "b32 b32 -> b32", lambda a, b: a & 0xFFFF | b << 16)
define("pack_lh_b32_b16", "b32 b32 -> b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
define("pack_hl_b32_b16", "b32 b32 -> b32", lambda a, b: a >> 16 | b << 16)
define("pack_hh_b32_b16", "b32 b32 -> b32", lambda a, b: a >> 16 | b & 0xFFFF0000)


@instruction(r"s_cmp(k?)_(eq|lg|lt|le|gt|ge)_([iu]32|u64)")
def _compare(statement: Statement, immediate: str, relation: str, type_name: str) -> Run:
    a, b = statement.operands
    left = reader(a, type_name)
    right = reader(_immediate(b, signed=type_name == "i32") if immediate else b, type_name)
    holds = getattr(operator, "ne" if relation == "lg" else relation)
    return lambda waves: waves.set_scc(holds(left(waves), right(waves)))


@instruction("s_movrel([sd])_b(?:32|64)")
def _move_relative(statement: Statement, indexed: str) -> Run:
    """M0 is added to the number of the source or of the destination."""
    destination, source = statement.operands
    read, read_m0 = bits_reader(source, f"b{32 * destination.count}"), bits_reader(M0)

    def run(waves: Waves) -> None:
        offsets = read_m0(waves)
        for offset in np.unique(offsets[waves.active]).tolist():
            moved = (source if indexed == "s" else destination).part(offset, destination.count)
            those = waves.active & (offsets == offset)
            if moved.index + moved.count > VCC.index:
                raise Fault("its register index is out of range", first_lane(those)[0])
            if indexed == "s":
                write_bits(waves, destination, bits_reader(moved)(waves), those)
            else:
                write_bits(waves, moved, read(waves), those)

    return run


@instruction(r"s_bitcmp([01])_(b32|b64)")
def _compare_bit(statement: Statement, expected: str, type_name: str) -> Run:
    value, index = reader(statement.operands[0], type_name), reader(statement.operands[1])
    return lambda waves: waves.set_scc(numerics.shift_right(value(waves), index(waves)) & 1 == int(expected))


@instruction(rf"s_({'|'.join(_LOGIC)})_(save|wr)exec_(b32|b64)")
def _update_exec(statement: Statement, logic: str, keeps: str, bits: str) -> Run:
    destination, source = statement.operands
    mask = EXEC.part(0, TYPES[bits].itemsize // 4)
    read, read_exec = reader(source, bits), reader(mask, bits)
    write, write_exec = writer(destination, bits), writer(mask, bits)

    def run(waves: Waves) -> None:
        old = read_exec(waves)
        new = _LOGIC[logic](read(waves), old)
        write(waves, old if keeps == "save" else new)
        write_exec(waves, new)
        waves.set_scc(new != 0)

    return run
