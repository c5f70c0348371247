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
        steps = [
            [copy.descriptor(buffer, Place({**corner, K: k})) for (copy, buffer), corner in ((a, {M: row}), (b, {}))]
            for k in map(index, range(0, depth, self._mma.k))
        ]
        return self._issued(steps, [a[0].is_k_major, b[0].is_k_major], None)

    def added(self, accumulator: Tile, a: Tile, b: Staged) -> Tile:
        """`accumulator + a @ b.T`, where `a` is a rounded result of another product."""
        words = [x for run in a.runs for x in _words(run)]
        steps = [
            [*words[i : i + _A_WORDS], b[0].descriptor(b[1], Place({K: index(i // _A_WORDS * self._mma.k)}))]
            for i in range(0, len(words), _A_WORDS)
        ]
        return self._issued(steps, [b[0].is_k_major], accumulator)

    def _issued(self, steps: Sequence[Sequence[Value]], k_major: Sequence[bool], accumulator: Tile | None) -> Tile:
        mma, count = self._mma, self.layout.register_count
        old = [x for run in accumulator.runs for x in _words(run)] if accumulator else []
        name = f"wgmma.mma_async.sync.aligned.m{mma.m}n{mma.n}k{mma.k}.f32.{mma.a}.{mma.b}"
        sums, transposed = _listed(0, count), ", ".join(str(int(not x)) for x in k_major)
        lines, first = ["wgmma.fence.sync.aligned;"], count + len(old)
        for number, step in enumerate(steps):
            a = _listed(first, _A_WORDS) if len(step) > 2 else f"${first}"
            first += len(step)
            lines.append(f"{name} {sums}, {a}, ${first - 1}, {int(bool(old or number))}, 1, 1, {transposed};")
        operands = [x for step in steps for x in step]
        new, run = iter(_through("\n".join(lines), old, operands, count)), vectors.of(PAIR, mlir.element(f32))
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
