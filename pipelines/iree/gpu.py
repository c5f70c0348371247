"""Contractions on a GPU: a spec for IREE's TileAndFuse, on a product that is one dispatch region."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_gpu

from ck_mlir import mlir
from ck_mlir.mlir import Operation
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build, numerics, panels
from ck_mlir.pipelines.iree.contraction import Contraction
from ck_mlir.pipelines.iree.panels import Panels
from ck_mlir.pipelines.iree.spec import THREAD_GRID, Spec, intrinsic
from ck_mlir.pipelines.program import widest_grid
from ck_mlir.targets import Target


def fits_one_launch(contraction: Contraction, spec: Spec) -> bool:
    """IREE gives each tile a workgroup if it knows their number, however large that is."""
    sizes = list(map(contraction.static_size, "bmn"))
    tiles = (-(-size // tile) for size, tile in zip(sizes, (1, *spec.block[:2]), strict=True) if size)
    return None in sizes or math.prod(tiles) <= widest_grid(spec.target, spec.threads)


def is_direct(contraction: Contraction, spec: Spec) -> bool:
    """Whether IREE can be trusted to tile the operands where they lie, with no panels."""
    counts = [len(contraction.loops[kind]) for kind in "bmnk"]
    extents = [value.type.shape[axis] for value, axis in contraction.axes]  # negative if dynamic
    if counts[0] > 1 or counts[1:] != [1, 1, 1] or min(extents) <= 1 or contraction.slides:
        return False
    if spec.mma is None or spec.types[:2] != (contraction.a.dtype, contraction.b.dtype):
        return False
    if any(queries.producer(x.value, "arith.constant", "tensor.empty") for x in (contraction.a, contraction.b)):
        return False  # IREE folds them into the product, which then fits no spec
    return contraction.starts_at_zero and (spec.target.is_amd or _is_whole(contraction, spec))


def _is_whole(contraction: Contraction, spec: Spec) -> bool:
    sizes = map(contraction.static_size, "mnk")
    return all(size and size % tile == 0 for size, tile in zip(sizes, spec.block, strict=True))


def lower_directly(contraction: Contraction, spec: Spec) -> None:
    """One kernel for the product and its epilogue."""
    order = [loop for kind in "bmnk" for loop in contraction.loops[kind]]
    operands = contraction.a, contraction.b, contraction.c
    maps = [build.projection(len(order), [order.index(loop) for loop in queries.loops_of(x.map)]) for x in operands]
    epilogue = _epilogue(contraction.op, spec.target)
    with ir.InsertionPoint(epilogue or contraction.op):
        zeros = build.zeros(contraction.c.value.type.shape, mlir.element(contraction.c.dtype))
        product = build.generic([contraction.a.value, contraction.b.value], zeros, maps, contraction.multiply_add)
        loops, padded = "Bmnk"[-len(order) :], not _is_whole(contraction, spec)
        product.owner.attributes["compilation_info"] = _compilation_info(spec, loops, padded)
        contraction.op.result.replace_all_uses_with(product)
        members = [zeros.owner, product.owner]
        if epilogue:
            members.append(epilogue.clone())
            epilogue.result.replace_all_uses_with(members[-1].result)
        build.dispatch(members, [])


def lower_through_panels(contraction: Contraction, spec: Spec) -> None:
    with ir.InsertionPoint(contraction.op):
        # Off the matrix cores, a thread reads a run of rows at a time. On them, it reads a run of k.
        tiles = Panels(contraction, spec.block, k_fastest=spec.mma is not None)
        product = tiles.multiply(spec.types[:2], _compilation_info(spec, panels.LOOPS, padded=False))
        contraction.op.result.replace_all_uses_with(tiles.unpack(product))


def _epilogue(product: Operation, target: Target) -> Operation | None:
    """The element-wise op that alone consumes the product."""
    users = queries.users(product.result)
    if len(users) != 1:
        return None
    op, operand = users[0]
    if op.operation.parent != product.operation.parent or not queries.is_elementwise(op):
        return None
    maps = queries.maps_of(op)
    is_plain = maps[operand].is_permutation and all(x.is_projected_permutation for x in maps)
    is_arithmetic = all(x.operation.name.startswith(("arith.", "math.", "linalg.yield")) for x in queries.nested(op))
    if any(numerics.needs_plain_loops(x, target) for x in queries.nested(op)):
        return None
    return op if is_plain and is_arithmetic and queries.overwrites(op, len(op.inputs)) else None


def _compilation_info(spec: Spec, loops: str, padded: bool) -> Any:
    """`loops` has m, n and k for the loops of the block. B, M, N and K, if present, are taken one at a time."""

    def per_loop(letters: str, sizes: Sequence[int], ones: str = "") -> Any:
        given = dict(zip(letters, sizes, strict=True)) | dict.fromkeys(ones, 1)
        return build.integers([given.get(loop, 0) for loop in loops])

    (m, n, k), (unit_m, unit_n, unit_k) = spec.block, spec.granule
    config = {
        "workgroup": per_loop("mn", (m, n), ones="BMN"),
        "reduction": per_loop("k", [k // unit_k], ones="K"),
        "promote_operands": build.integers([0, 1]),
    }
    if spec.mma is None:
        config["thread"] = per_loop("mn", (m // THREAD_GRID, n // THREAD_GRID), ones="BMN")
    else:
        config["subgroup"] = per_loop("mn", (m // unit_m, n // unit_n), ones="MN")
        # With col_major, a lane's sums are neighbours along N, and are stored as vectors.
        config["mma_kind"] = iree_gpu.MMAAttr.get(intrinsic(spec.mma, spec.target), col_major=spec.target.is_amd)
    if padded:
        config["padding"] = per_loop("mnk", spec.block, ones="B")
    options = iree_gpu.PipelineOptionsAttr.get(
        prefetch_num_stages=2 if spec.mma else 0, no_reduce_shared_memory_bank_conflicts=not spec.pads_lds
    )
    translation = iree_codegen.TranslationInfoAttr.get(
        iree_gpu.PipelineAttr.get(iree_gpu.LoweringPipeline.TileAndFuse),
        None,
        [spec.threads, 1, 1],
        spec.target.wave_size,
        ir.DictAttr.get({"gpu_pipeline_options": options}),
    )
    return iree_codegen.CompilationInfoAttr.get(iree_gpu.LoweringConfigAttr.get(ir.DictAttr.get(config)), translation)
