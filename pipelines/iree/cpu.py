"""Contractions on the CPU: widen once into panels, then multiply tiles that fit the vector registers."""

from __future__ import annotations

from typing import Any

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.pipelines.iree.contraction import Contraction
from ck_mlir.pipelines.iree.panels import Panels

# Six rows of two 256-bit vectors fill 12 of AVX2's 16 registers, and leave room for B's row and one of A.
_ROWS, _ROW_BYTES = 6, 64
# A task sweeps this many tiles of A over B's panels, of which it takes few enough to keep them in cache.
_TASK_ROW_TILES, _TASK_B_BYTES = 64, 32768


def lower(contraction: Contraction) -> None:
    dtype = contraction.c.dtype
    rows = min(_ROWS, contraction.static_size("m") or _ROWS)
    columns = _ROW_BYTES // dtype.size
    while columns // 2 >= (contraction.static_size("n") or columns):
        columns //= 2
    column_tiles = max(_TASK_B_BYTES // _ROW_BYTES // (contraction.static_size("k") or _TASK_B_BYTES), 1)
    with ir.InsertionPoint(contraction.op):
        tiles = Panels(contraction, (rows, columns, 1))
        product = tiles.multiply((dtype, dtype), _compilation_info(rows, columns, column_tiles))
        contraction.op.result.replace_all_uses_with(tiles.unpack(product))


def _compilation_info(rows: int, columns: int, column_tiles: int) -> Any:
    return mlir.attribute(
        f"""#iree_codegen.compilation_info<
          lowering_config = #iree_cpu.lowering_config<
            distribution = {[1, _TASK_ROW_TILES, column_tiles, 0, 0, 0, 0]},
            vector_common_parallel = {[1, 1, 1, rows, columns, 0, 0]},
            vector_reduction = {[0, 0, 0, 0, 0, 1, 1]}>,
          translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Mmt4dTilingExpert>>>"""
    )
