"""Which kernel an eager call takes: one for its very sizes or, once a size keeps changing, one for all sizes."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ck_mlir import dialects, pipelines
from ck_mlir.api.kernel import Kernel, as_schedule, compile_for
from ck_mlir.artifacts import winners
from ck_mlir.launch import fingerprint
from ck_mlir.launch.checks import new_result
from ck_mlir.launch.devices import choose_device
from ck_mlir.ops.base import Op
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.gemm import Contraction, Gemm, GemmReduce, GroupedGemm, split_groups
from ck_mlir.ops.operands import as_tensor, flatten
from ck_mlir.pipelines.program import GROUPS
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES
from ck_mlir.targets import Target, target_of

Scheduled = Schedule | str | None

# How many ops that differ only in these sizes get kernels of their own.
_PATIENCE = {"m": 2, "n": 2, "k": 2, "b": 2, "bmnk": 64}
_SMALLEST_BUCKET = 64
_REMEMBERED_OPS = 4096

_seen: collections.Counter[tuple[Op, Target, Schedule]] = collections.Counter()
_chosen = fingerprint.Memo[tuple[Kernel, str]](_REMEMBERED_OPS)  # for a call's fingerprint, its kernel and device


def run(
    like: Callable[..., Op],
    arguments: tuple[Any, ...],
    options: Mapping[str, Any],
    out: Any,
    device: str,
    schedule: Scheduled,
    wait: bool = True,
) -> Any:
    """Run the op `like(*arguments, out=out, **options)`. A call like an earlier one skips describing it."""

    def key() -> Hashable:
        try:
            settings = map(fingerprint.of_option, (device, *options.values()))
            return like, as_schedule(schedule), fingerprint.of_argument((*arguments, out)), *options, *settings
        except fingerprint.Opaque:
            return None

    if (chosen := _chosen.get(before := key())) is None:
        op = like(*arguments, out=out, **options)
        is_certain = before is not None and key() == before  # another thread may have rebound what an epilogue reads
        chosen = _choose(op, arguments, out, device, schedule)
        if is_certain:
            _chosen.remember(before, chosen)
    return chosen[0]._run(arguments, out, chosen[1], wait=wait)


def _choose(op: Op, arguments: Sequence[Any], out: Any, device: str, schedule: Scheduled) -> tuple[Kernel, str]:
    values = flatten((*arguments, *(out if isinstance(out, tuple) else (out,))))
    if isinstance(op, GroupedGemm):
        values = flatten(x for group in split_groups([*arguments, out]) for x in group)
    tensors = [as_tensor(x, "a tensor") for x in values if hasattr(x, "__dlpack__")]
    chosen = choose_device(device, tensors)
    if out is None and all(isinstance(x, np.ndarray) for x in tensors):
        for result in (p.tensor for p in op._signature.outputs if p.tensor.is_static):
            new_result(None, result)  # whose pages stay untouched; one that cannot be had is refused before compiling
    return kernel_for(op, target_of(chosen), as_schedule(schedule), arguments), chosen.name


def kernel_for(op: Op, target: Target, schedule: Schedule, arguments: Sequence[Any]) -> Kernel:
    if isinstance(op, GroupedGemm) and not _is_tuned(op, target, schedule):
        shapes = [[np.shape(flatten([x])[0]) for x in operand] for operand in arguments[:2]]
        groups = [op._label_sizes(a, b) for a, b in zip(*shapes, strict=True)]
        typical = {label: sum(group.get(label, 1) for group in groups) // len(groups) for label in groups[0]}
        return _for_sizes(op, target, schedule, _buckets({**typical, GROUPS: len(groups)}))
    return _for_op(op, target, schedule)


def forget() -> None:
    """Choose every kernel anew, as there is a new winner."""
    for remembering in (_is_tuned, _for_op, _for_sizes, compile_for):
        remembering.cache_clear()
    _chosen.clear()
    _seen.clear()


@functools.lru_cache(_REMEMBERED_OPS)
def _is_tuned(op: Op, target: Target, schedule: Schedule) -> bool:
    return schedule == Schedule() and winners.exist() and winners.winner(op, dialects.build(op), target) is not None


@functools.lru_cache(_REMEMBERED_OPS)
def _for_op(op: Op, target: Target, schedule: Schedule) -> Kernel:
    if not isinstance(op, Gemm | GemmReduce | Formula) or _is_tuned(op, target, schedule):
        return compile_for(op, target, schedule)
    if any(p.tensor.span_at({}) * p.dtype.size > NEAR_BYTES for p in op._signature.tensors):
        return compile_for(op, target, schedule)
    families = set()
    for general, sizes, patience in op._generalizations() if isinstance(op, Formula) else _generalizations(op):
        if _seen[general, target, schedule] >= patience:
            return _for_sizes(general, target, schedule, _buckets(sizes))
        families.add((general, target, schedule))
    kernel = compile_for(op, target, schedule)
    _seen.update(families)
    return kernel


def _generalizations(op: Contraction) -> Iterator[tuple[Op, dict[str, int], int]]:
    """Ops with run-time sizes that serve `op` too, each with those sizes and its patience."""
    sizes = op._label_sizes(op._a.shape, op._b.shape)
    for letters, patience in _PATIENCE.items():
        if (general := op._left_to_run_time(letters)) != op:
            yield general, {label: size for label, size in sizes.items() if label[:1] in letters}, patience


def _buckets(sizes: dict[str, int]) -> tuple[tuple[str, int], ...]:
    """Powers of two, so that few schedules are ever chosen."""
    least = {name: _SMALLEST_BUCKET if name in ("m", "n", "k") else 1 for name in sizes}
    return tuple((name, max(1 << (size - 1).bit_length(), least[name])) for name, size in sizes.items())


@functools.lru_cache(_REMEMBERED_OPS)
def _for_sizes(op: Op, target: Target, schedule: Schedule, typical: tuple[tuple[str, int], ...]) -> Kernel:
    return compile_for(op, target, pipelines.schedule_for(dialects.build(op), target, schedule, dict(typical)))
