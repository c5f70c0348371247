"""Whole products by wgmma, whose result can be the next one's operand as it stands in the registers.

A product runs on by itself. Its registers mean nothing until they have been through `wait`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from iree.compiler.dialects import llvm

from ck_mlir import mlir
from ck_mlir.dtypes import f32
from ck_mlir.mlir import Type, Value
from ck_mlir.pipelines.tiled.arch.copy import OperandBuffer
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.copies import WgmmaCopy
from ck_mlir.pipelines.tiled.arch.hopper.matrix import Wgmma
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.symbolic import Index, index
from ck_mlir.targets import Mma

PAIR = 2  # a lane's neighbouring columns
_A_WORDS = 4  # of one instruction
_CONSTRAINTS = {"f32": "f", "i32": "r", "i64": "l"}

Staged = tuple[WgmmaCopy, OperandBuffer]


class WarpgroupProduct:
    """Each of `warpgroups` has `mma.m` rows along M, and all the columns."""

    def __init__(self, kernel: KernelBuilder, mma: Mma, warpgroups: int) -> None:
        self._kernel, self._mma = kernel, mma
        self.layout: Layout = Wgmma(mma).accumulator(N, M).across_threads(M, warpgroups)

    def of_shared(self, a: Staged, row: Index, b: Staged, depth: int) -> Tile:
        """`a @ b.T`, from that row of `a` on."""
        descriptors = [a[0].descriptor(a[1], Place({M: row})), b[0].descriptor(b[1], Place())]
        return self._issued([a[0], b[0]], descriptors, depth, [])

    def added(self, accumulator: Tile, a: Tile, b: Staged) -> Tile:
        """`accumulator + a @ b.T`, where `a` is a rounded result of another product."""
        words, old = ([x for run in tile.runs for x in _words(run)] for tile in (a, accumulator))
        depth = len(words) // _A_WORDS * self._mma.k
        return self._issued([b[0]], [b[0].descriptor(b[1], Place()), *words], depth, old)

    def _issued(self, copies: Sequence[WgmmaCopy], operands: Sequence[Value], depth: int, old: Sequence[Value]) -> Tile:
        """`operands` are a descriptor for each copy, then A's words if it has none.

        The descriptors advance inside the assembly. LLVM would keep each k's in two registers, all through a loop.
        """
        mma, count = self._mma, self.layout.register_count
        name = f"wgmma.mma_async.sync.aligned.m{mma.m}n{mma.n}k{mma.k}.f32.{mma.a}.{mma.b}"
        first, transposed = count + len(old), ", ".join(str(int(not x.is_k_major)) for x in copies)
        lines = ["{ .reg .b64 descriptor<2>;", "wgmma.fence.sync.aligned;"]
        for step, k in enumerate(range(0, depth, mma.k)):
            distances = (int(x.slabs.unswizzled(Place({K: index(k)}))) // WIDEST for x in copies)
            lines += [f"add.s64 descriptor{i}, ${first + i}, {distance};" for i, distance in enumerate(distances)]
            a = _listed(first + 1 + step * _A_WORDS, _A_WORDS) if len(copies) == 1 else "descriptor0"
            b, adds = f"descriptor{len(copies) - 1}", int(bool(old or step))
            lines.append(f"{name} {_listed(0, count)}, {a}, {b}, {adds}, 1, 1, {transposed};")
        new, run = iter(_through("\n".join([*lines, "}"]), old, operands, count)), vectors.of(PAIR, mlir.element(f32))
        return Tile(self._kernel, self.layout, [_run(new, run) for _ in range(count // PAIR)])


def commit() -> None:
    """The products since the last commit are one group."""
    ptx.instruction("wgmma.commit_group.sync.aligned;")


def wait(tiles: Sequence[Tile], later_groups: int = 0) -> list[Tile]:
    """The results of these products, once all but so many of the latest groups are done."""
    return pinned(tiles, f"wgmma.wait_group.sync.aligned {later_groups};")


def pinned(tiles: Sequence[Tile], text: str = "") -> list[Tile]:
    """The same tiles. They are computed before this point, and are not used until after it."""
    words = [[x for run in tile.runs for x in _words(run)] for tile in tiles]
    new = iter(_through(text, [x for own in words for x in own], []))
    return [tile.holding([_run(new, run.type) for run in tile.runs]) for tile in tiles]


def _words(run: Value) -> list[Value]:
    """A pair's registers."""
    return vectors.items(run) if run.type.element_type.width == 32 else [vectors.bitcast(run, mlir.integer(32))]


def _run(words: Iterator[Value], pair: Type) -> Value:
    return (
        vectors.pack([next(words), next(words)])
        if pair.element_type.width == 32
        else vectors.bitcast(next(words), pair)
    )


def _listed(first: int, count: int) -> str:
    return f"{{{', '.join(f'${i}' for i in range(first, first + count))}}}"


def _through(text: str, old: Sequence[Value], others: Sequence[Value], count: int = 0) -> list[Value]:
    """Assembly that writes the registers of `old` or, if there are none, `count` new ones of f32."""
    types = [x.type for x in old] or [mlir.element(f32)] * count
    kinds = [f"={_CONSTRAINTS[str(x)]}" for x in types] + list(map(str, range(len(old))))
    constraints = ",".join([*kinds, *(_CONSTRAINTS[str(x.type)] for x in others), "~{memory}"])
    results = llvm.inline_asm(
        llvm.StructType.get_literal(types), [*old, *others], text, constraints, has_side_effects=True, convergent=True
    )
    return [llvm.extractvalue(x, results, [i]) for i, x in enumerate(types)]
