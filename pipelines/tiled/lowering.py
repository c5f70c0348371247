"""The `tiled` pipeline: our own lowering of contractions, attention and permutes to per-thread kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping

from iree.compiler import ir, passmanager

from ck_mlir import mlir
from ck_mlir.errors import OperandError
from ck_mlir.mlir import Operation
from ck_mlir.pipelines import host
from ck_mlir.pipelines.program import Program
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph, Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, K, M, N
from ck_mlir.pipelines.tiled.graph.reader import read
from ck_mlir.pipelines.tiled.kernels.attention import match as attention_matcher
from ck_mlir.pipelines.tiled.kernels.attention import plan as attention
from ck_mlir.pipelines.tiled.kernels.contraction import choice
from ck_mlir.pipelines.tiled.kernels.contraction import match as contraction
from ck_mlir.pipelines.tiled.kernels.contraction.generator import generate
from ck_mlir.pipelines.tiled.kernels.elementwise import match as elementwise
from ck_mlir.pipelines.tiled.kernels.elementwise import permute
from ck_mlir.pipelines.tiled.kernels.standalone import Standalone
from ck_mlir.pipelines.tiled.lang.executable import Executable
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES, WIDEST
from ck_mlir.signature import MAX_EXTENT, Signature
from ck_mlir.symbolic import index
from ck_mlir.targets import Target


def lower(linalg: str, target: Target, schedule: Schedule) -> Program:
    """Raises `Unsupported` for IR outside the accepted form."""
    with mlir.context():
        source = Source(linalg, target)
        module = ir.Module.create()
        executable, name, signature = Executable(module), source.name, source.signature
        if kernel := next(source.standalones(schedule), None):
            schedule, entries = kernel.schedule, [kernel.generate(executable, name, signature, target)]
        else:
            schedule = source.complete(schedule, {})
            entries = [
                generate(executable, name + suffix, source.knowing(multiples), signature, target, schedule, multiples)
                for suffix, multiples in source.variants(schedule).items()
            ]
        flags = host.select_target(module, target)
        _run(module, "canonicalize,cse")
        stages = {"generic": str(source.module), "kernel": str(module)}
    return Program(signature, target, schedule, stages, flags, tuple(entries), max_dynamic_bytes=NEAR_BYTES)


def default_schedule(linalg: str, target: Target, schedule: Schedule, typical: Mapping[str, int]) -> Schedule:
    with mlir.context():
        source = Source(linalg, target)
        kernel = next(source.standalones(schedule), None)
        return kernel.schedule if kernel else source.complete(schedule, typical)


def standalone_schedules(linalg: str, target: Target) -> list[Schedule]:
    """Those that are worth a try for a permute or attention, the default first. For contractions, none."""
    with mlir.context():
        return [kernel.schedule for kernel in Source(linalg, target).standalones(Schedule())]


class Source:
    def __init__(self, linalg: str, target: Target) -> None:
        if target.family == "cpu":
            raise Unsupported("it has no main loop for the CPU")
        self.module, self._target = mlir.parse(linalg), target
        _run(self.module, "linalg-generalize-named-ops")
        self._function: Operation = mlir.only_function(self.module)
        self.signature: Signature = mlir.read_signature(self._function)
        name = self._function.attributes["sym_name"].value
        self.name = name if name.isascii() and name.isidentifier() else "kernel"

    def standalones(self, schedule: Schedule) -> Iterator[Standalone]:
        """For a permute or attention, the kernels that agree with `schedule`, the best first. Otherwise none."""
        if softmax := attention_matcher.match(self.graph):
            yield from attention.ranked(softmax, self._target, schedule)
        elif mapping := elementwise.match(self.graph):
            yield from permute.ranked(mapping, self._target, schedule)

    @functools.cached_property
    def graph(self) -> Graph:
        """For any run-time sizes."""
        return read(self._function, self.signature, {})

    @functools.cached_property
    def problems(self) -> list[GemmView]:
        """For any run-time sizes."""
        return self._read({})

    def knowing(self, multiples: Mapping[str, int]) -> list[GemmView]:
        """The problems, given that `multiples` divide the run-time sizes."""
        return self._read(multiples) if multiples else self.problems

    def _read(self, multiples: Mapping[str, int]) -> list[GemmView]:
        sizes = {x: index(x) // multiples.get(x, 1) * multiples.get(x, 1) for x in self.signature.symbols}
        try:
            problems = contraction.match(read(self._function, self.signature, sizes) if multiples else self.graph)
        except OverflowError as error:
            raise OperandError(f"{error}; the limit is {MAX_EXTENT - 2**16}. Split the call.") from None
        if problems is None:
            raise Unsupported(
                "a reduction is not a sum of products of two tensors"
                if self.graph.reductions
                else "only a contraction may have run-time sizes, groups or several results, or accumulate"
            )
        return problems

    def complete(self, schedule: Schedule, typical: Mapping[str, int]) -> Schedule:
        # The general variant needs the most registers, so a schedule that suits it suits all.
        return choice.complete(self.problems, self._target, schedule, self.signature.grouped, typical)

    def variants(self, schedule: Schedule) -> dict[str, dict[str, int]]:
        """With run-time sizes: one for whole tiles, one for aligned runs, and one for anything."""
        assert schedule.block
        aligned: dict[str, int] = {}
        for tensor in (p.tensor for p in self.signature.tensors):
            contiguous = [size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride == 1]
            for symbol in (
                x for x in (*contiguous, *tensor.strides, tensor.offset) if contiguous and isinstance(x, str)
            ):
                aligned[symbol] = math.lcm(aligned.get(symbol, 1), WIDEST // tensor.dtype.size)
        whole = dict(aligned)
        for problem in self.problems:
            for axis, size in zip((M, N, K), schedule.block, strict=True):
                if (symbol := problem.extents[axis].text) in self.signature.symbols:
                    whole[symbol] = math.lcm(whole.get(symbol, 1), size)
        variants = {"_whole": whole, "_aligned": aligned, "": {}}
        return {
            suffix: x for (suffix, x), after in zip(variants.items(), (aligned, {}, None), strict=True) if x != after
        }


def _run(module: ir.Module, passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
