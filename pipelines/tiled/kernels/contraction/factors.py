"""A contraction's factors as a chip multiplies them: in the narrowest types that are exact, with their scales apart.

A factor `data * scale` whose product may be reassociated gives up its scale. One that is the same all along K moves to
the epilogue. One that is the same for a block of K goes to the matrix instruction, if that takes it, and otherwise
multiplies the block's partial sums.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ck_mlir import capabilities, mlir
from ck_mlir.dtypes import DType, accumulator_for, bf16, e8m0, f32, fp4, i8
from ck_mlir.pipelines.tiled.graph.expressions import apply, is_op, unextended
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import BlockScales, GemmView, K
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Load, Node, Position, Supplied, replaced, walk
from ck_mlir.pipelines.tiled.kernels.contraction import exact
from ck_mlir.pipelines.tiled.kernels.contraction.exact import own_type
from ck_mlir.pipelines.tiled.lang.narrow import Nibble
from ck_mlir.pipelines.tiled.lang.view import shared_by
from ck_mlir.symbolic import variable
from ck_mlir.targets import MX_BLOCK, Mma, Target

_SHORTEST_BLOCK = 16
_USUAL_BLOCK = 128  # in shorter ones, scaling the partial sums costs more than a wider instruction does
_EXACT_I32_TERMS = 2**17  # fewer products of two i8 cannot overflow

_Types = tuple[DType, DType]


class _Factor(NamedTuple):
    whole: Node
    data: Node
    scale: Node | None = None  # one that varies along K


def instructions(problem: GemmView, target: Target) -> list[Mma]:
    """Those that the main loop may use."""
    assert problem.operands
    a, b = (mlir.dtype_of(operand.type) for operand in problem.operands)
    found = [mma for mma in capabilities.matrix_instructions(target, a, b) if _serves(mma, problem.scales)]
    if not found:
        raise Unsupported(f"{target} has no {target.mma_name} that the main loop can use for {a} times {b}")
    return found


def _serves(mma: Mma, scales: BlockScales | None) -> bool:
    return scales is None or (mma.takes_scales if scales.are_exponents else mma.k <= scales.depth)


def words_along_k(operand: Node) -> Load | None:
    """The load that an fp4 operand is read by, if each word holds consecutive k with the first in its lowest bits."""
    if not isinstance(operand, Nibble):
        return None
    word, bit = operand.operands
    assert isinstance(word, Load) and isinstance(bit, Position)
    count, place = word.type.width // 4, variable("_element", word.type.width // 4 - 1)
    is_in_order = bit.index.substitute({K: variable("_block") * count + place}) == place * 4
    return word if is_in_order and shared_by(word, K) >= count else None


def for_target(problem: GemmView, target: Target, shape: tuple[int, int, int] | None) -> GemmView:
    """The same problem, with operands of a matrix instruction's types. One of that shape is preferred."""
    problem = _with_types(problem, target, shape)
    if problem.twin is None:
        return problem
    twin = _with_types(replace(problem.twin, stores=problem.stores), target, shape)
    if _form(twin) != _form(problem):
        raise Unsupported("two products that a result mixes need different instructions, or blocks of scales")
    return replace(problem, stores=twin.stores, twin=replace(twin, stores=()))


def _form(product: GemmView) -> tuple[object, ...]:
    assert product.operands
    (a, b), scales = product.operands, product.scales
    words = words_along_k(b)
    return a, b.type, words and words.type, scales and (scales.depth, scales.a, scales.b is None, scales.are_exponents)


def _with_types(problem: GemmView, target: Target, shape: tuple[int, int, int] | None) -> GemmView:
    if problem.operands is None or problem.extents[K] == 0 or not _has_choices(problem.operands, target):
        return problem
    given, outer = zip(*map(_parts, problem.operands), strict=True)
    choices = (
        (types, *way)
        for mmas in ([mma for mma in target.mmas if mma.shape == shape], target.mmas)
        for way in _ways(given, target)
        for types in _types(problem, *way, mmas, target)
    )
    if (choice := next(choices, None)) is None:
        reason = f"{target} has no {target.mma_name} for the operands' types"
        raise Unsupported(". ".join([reason, *(x.rstrip(".") for x in _remedies(given))]))
    types, factors, scales = choice
    after: list[Node | float] = [x for x in outer if x]
    after += [2.0 for x, dtype in zip(factors, types, strict=True) if exact.is_halved(own_type(x.data), dtype, target)]
    if types[0] is i8 and problem.accumulator.is_float and not scales and problem.extents[K].high >= _EXACT_I32_TERMS:
        scales = BlockScales(_USUAL_BLOCK, None, None)
    total = problem.sum if scales else Supplied(mlir.element(accumulator_for(*types)), problem.sum.name)
    value: Node = total if total is problem.sum else apply("sitofp", total, to=problem.sum.type)
    for factor in after:
        value = apply("mulf", value, factor)
    a, b = (exact.converted(x.data, dtype, target) for x, dtype in zip(factors, types, strict=True))
    return replace(
        problem,
        operands=(a, b),
        scales=scales,
        sum=total,
        stores=tuple(replace(x, value=replaced(x.value, {problem.sum: value})) for x in problem.stores),
        reductions=tuple(replace(x, value=replaced(x.value, {problem.sum: value})) for x in problem.reductions),
        notes=tuple(_notes(factors, types, target)),
    )


def _has_choices(operands: Sequence[Node], target: Target) -> bool:
    """Other operands are multiplied in the types that they are stated in, or widened as `capabilities` says."""
    if any(map(_is_scaled, operands)) or any(node.type.width == 4 for node in walk(operands)):
        return True
    a, b = map(own_type, operands)
    return target.is_amd and all(x.type.width <= 16 for x in operands) and (a is not b or a.is_fp8)


def _is_scaled(node: Node) -> bool:
    may_move = isinstance(node, Apply) and "reassoc" in str(node.attributes.get("fastmath"))
    return may_move and is_op(node, "arith.mulf") and node.type == mlir.element(f32)


def _parts(node: Node) -> tuple[_Factor, Node | None]:
    """The factor, and its scale if that is the same all along K."""
    if not _is_scaled(node):
        return _Factor(node, node), None
    data, scale = node.operands
    return (_Factor(node, data, scale), None) if K in scale.variables else (_Factor(data, data), scale)


def _block_scales(factors: Sequence[_Factor]) -> BlockScales | None:
    depths = [shared_by(x.scale, K) for x in factors if x.scale]
    return BlockScales(min(depths), factors[0].scale, factors[1].scale) if depths else None


def _ways(factors: Sequence[_Factor], target: Target) -> Iterator[tuple[Sequence[_Factor], BlockScales | None]]:
    """Where the scales along K may be applied, the cheapest first."""
    unsplit = [_Factor(x.whole, x.whole, x.scale) for x in factors]
    if (scales := _block_scales(factors)) is None:
        yield factors, None
        return
    exponents = [x.scale and unextended(x.scale) for x in factors]
    if scales.depth >= MX_BLOCK and all(x is None or own_type(x) is e8m0 for x in exponents):
        yield factors, BlockScales(scales.depth, *exponents)
    if scales.depth < _USUAL_BLOCK and all(exact.fits(x.data, bf16, target) for x in unsplit):
        yield unsplit, None
    if scales.depth >= _SHORTEST_BLOCK:
        yield factors, scales
    yield unsplit, None


def _types(
    problem: GemmView, factors: Sequence[_Factor], scales: BlockScales | None, mmas: Sequence[Mma], target: Target
) -> list[_Types]:
    """Those of the instructions that can multiply the factors, the fastest first."""

    def takes(factor: _Factor, dtype: DType) -> bool:
        if dtype is fp4:
            return own_type(factor.data) is fp4 and words_along_k(exact.converted(factor.data, fp4, target)) is not None
        return exact.fits(factor.data, dtype, target)

    def sums_rightly(mma: Mma) -> bool:
        total = accumulator_for(mma.a, mma.b)
        return total is problem.accumulator or (mma.a is i8 and problem.accumulator is f32)

    def slowness(types: _Types) -> tuple[int, ...]:
        kept = sum(own_type(x.data) is dtype for x, dtype in zip(factors, types, strict=True))
        return sum(x.bits for x in types), -kept, types[0] is not i8, types[0] is not bf16

    pairs = dict.fromkeys((mma.a, mma.b) for mma in mmas if _serves(mma, scales) and sums_rightly(mma))
    return sorted((types for types in pairs if all(map(takes, factors, types))), key=slowness)


def _notes(factors: Sequence[_Factor], types: _Types, target: Target) -> Iterator[str]:
    """The slow paths that were taken, each with its remedy."""
    own = [own_type(x.data) for x in factors]
    if any(exact.is_halved(*pair, target) for pair in zip(own, types, strict=True)):
        yield (
            f"{target} multiplies the FNUZ formats, so f8E4M3FN is recoded on the way to LDS, at two instructions an "
            "element. To spare them, convert half of each value to float8_e4m3fnuz once, and double the scales."
        )
    elif types[0].bits == 32:
        yield from _remedies(factors)
    elif (
        types[0].bits == 16
        and all(x.is_fp8 for x in own)
        and not capabilities.matrix_instructions(target, *own)[0].a.is_fp8
    ):
        names = " or ".join(dict.fromkeys(mma.a.numpy.name for mma in target.mmas if mma.a.bits == 8))
        yield (
            f"{target} has no {target.mma_name} for {own[0]} times {own[1]}, so they are widened to {types[0]}. "
            f"For its 8-bit instructions, convert them once to {names}."
        )
    elif types[0].bits == 16 and all(exact.whole_range(x.data) for x in factors):
        yield (
            f"Less their zero points the integers do not fit in i8, so they are multiplied as {types[0]}, exactly. "
            "For the i8 instruction, leave zero= out and subtract its share in the epilogue."
        )
    elif (
        any(mma.takes_scales for mma in target.mmas)
        and fp4 in own
        and fp4 not in types
        and max(x.bits for x in own) <= 8
    ):
        yield f"fp4 is widened to {types[0]}. For the fp4 instruction, pack it along K, with E8M0 scales for each 32."


def _remedies(factors: Sequence[_Factor]) -> Iterator[str]:
    """For factors that only f32 holds."""
    if any(x.scale and shared_by(x.scale, K) < _SHORTEST_BLOCK for x in factors):
        yield f"The scales' blocks are multiplied out in f32. Make them a multiple of {_SHORTEST_BLOCK} along K."
    elif any(is_op(x.data, "arith.subf") for x in factors):
        yield "No 16-bit type holds the data less its zero point, so it is multiplied in f32. Pass zero= in 8 bits."
    elif all(own_type(x.data).bits == 16 for x in factors):
        yield "No 16-bit type holds both f16 and bf16, so they are multiplied in f32. Give A and B one type."
