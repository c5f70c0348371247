"""Which kernel an eager call takes: one for its very sizes or, once a size keeps changing, one for all sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ck_mlir import dialects, pipelines
from ck_mlir.api.graphs import interceptor
from ck_mlir.api.kernel import Kernel, as_schedule, compile_for, example_sizes
from ck_mlir.artifacts import winners
from ck_mlir.launch import fingerprint
from ck_mlir.launch.binding import Given, bind
from ck_mlir.launch.checks import new_result
from ck_mlir.launch.devices import choose_device
from ck_mlir.launch.runner import Repeated
from ck_mlir.ops.base import Op, Product
from ck_mlir.ops.gemm import GroupedGemm, split_groups
from ck_mlir.ops.operands import as_tensor, flatten
from ck_mlir.pipelines.program import Expected
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES
from ck_mlir.targets import Target, target_of

Scheduled = Schedule | str | None

_NEARLY = 1.04  # a schedule that costs up to so many times the least is as good as the best
_REMEMBERED_OPS = 4096

_seen = fingerprint.Memo[int](_REMEMBERED_OPS)  # for a general op, how many of its special cases have been compiled
_compiled = fingerprint.Memo[dict[Schedule, Kernel]](_REMEMBERED_OPS)
_chosen = fingerprint.Memo[Repeated](_REMEMBERED_OPS)  # for a call's fingerprint, its kernel on its device
_with_some_epilogue = fingerprint.Memo[Product](_REMEMBERED_OPS)  # for the fingerprint of all else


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
    if intercept := interceptor.get():
        return intercept(like, arguments, options, out, device, schedule)

    def key(options: Mapping[str, Any]) -> Hashable:
        try:
            settings = map(fingerprint.of_option, (device, *options.values()))
            return like, as_schedule(schedule), fingerprint.of_argument((*arguments, out)), *options, *settings
        except fingerprint.Opaque:
            return None

    chosen = _chosen.get(before := key(options))
    # An epilogue that has no key is known by its trace, which takes less than describing the whole op.
    rest = key({**options, "epilogue": None}) if before is None and callable(options.get("epilogue")) else None
    if rest is not None and (earlier := _with_some_epilogue.get(rest)):
        chosen = _chosen.get((rest, earlier._trace_epilogue(options["epilogue"])))
    if chosen is None:
        op = like(*arguments, out=out, **options)
        is_certain = before is not None and key(options) == before  # another thread may rebind what an epilogue reads
        kernel, name = _choose(op, arguments, out, device, schedule)
        chosen = kernel._run.for_calls_like(arguments, out, name)
        if is_certain:
            _chosen.remember(before, chosen)
        elif rest is not None and isinstance(op, Product):
            _chosen.remember((rest, _with_some_epilogue.remember(rest, op)._epilogue), chosen)
    return chosen(arguments, out, wait)


def _choose(op: Op, arguments: Sequence[Any], out: Any, device: str, schedule: Scheduled) -> tuple[Kernel, str]:
    values = flatten((*arguments, *(out if isinstance(out, tuple) else (out,))))
    if isinstance(op, GroupedGemm):
        values = flatten(x for group in split_groups([*arguments, out]) for x in group)
    tensors = [as_tensor(x, "a tensor") for x in values if hasattr(x, "__dlpack__")]
    chosen = choose_device(device, tensors)
    if out is None and all(isinstance(x, np.ndarray) for x in tensors):
        for result in (p.tensor for p in op._signature.outputs if p.tensor.is_static):
            new_result(None, result)  # whose pages stay untouched; one that cannot be had is refused before compiling
    return kernel_for(op, target_of(chosen), as_schedule(schedule)), chosen.name


def kernel_for(op: Op, target: Target, schedule: Schedule) -> Kernel:
    if op._example_sizes and not _is_tuned(op, target, schedule):
        # Its sizes are all left to run time and change from call to call, so a rough guide is enough.
        rough = {name: 1 << (size - 1).bit_length() for name, size in example_sizes(op).items()}
        return _for_sizes(op, target, schedule, Expected.at(rough))
    return _for_op(op, target, schedule)


def forget() -> None:
    """Choose every kernel anew, as there is a new winner."""
    for remembering in (_is_tuned, _for_op, _for_sizes, compile_for):
        remembering.cache_clear()
    _chosen.clear()
    _seen.clear()
    _compiled.clear()


@functools.lru_cache(_REMEMBERED_OPS)
def _is_tuned(op: Op, target: Target, schedule: Schedule) -> bool:
    return schedule == Schedule() and winners.exist() and winners.winner(op, dialects.build(op), target) is not None


@functools.lru_cache(_REMEMBERED_OPS)
def _for_op(op: Op, target: Target, schedule: Schedule) -> Kernel:
    families = set()
    for general, patience in () if _is_tuned(op, target, schedule) else op._generalizations():
        pairs = zip(general._signature.tensors, op._signature.tensors, strict=True)
        if any(not x.tensor.is_static and y.tensor.span_at({}) * y.dtype.size > NEAR_BYTES for x, y in pairs):
            continue
        if _seen.get((general, target, schedule), 0) >= patience:
            return _for_sizes(general, target, schedule, _call_of(general, op))
        families.add((general, target, schedule))
    kernel = compile_for(op, target, schedule)
    for family in families:
        _seen.remember(family, _seen.get(family, 0) + 1)
    return kernel


def _call_of(general: Op, op: Op) -> Expected:
    """The sizes that `op` gives to `general`, rounded so that few are ever ranked."""
    signature = general._signature
    sizes = bind(signature, [Given(p.tensor, is_on_host=True) for p in op._signature.tensors]).sizes
    exact = {name for promise in signature.promises for name in promise.factors}  # rounding these would add up
    rounded = {x: sizes[x] if x in exact else pipelines.rounded_up(sizes[x]) for x in signature.free_sizes}
    return Expected.at(rounded, pipelines.are_aligned(signature, sizes))


@functools.lru_cache(_REMEMBERED_OPS)
def _for_sizes(op: Op, target: Target, schedule: Schedule, expected: Expected) -> Kernel:
    """A kernel with one schedule. A new one is compiled only if none so far is nearly the best for these sizes."""
    key = op, target, schedule, expected.is_aligned
    compiled = _compiled.get(key) or _compiled.remember(key, {})
    good = _good_schedules(op, target, schedule, expected)
    if not (found := [compiled[x] for x in good if x in compiled]):
        found = [compiled.setdefault(good[0], compile_for(op, target, schedule, expected))]
    return found[0]


def _good_schedules(op: Op, target: Target, schedule: Schedule, expected: Expected) -> list[Schedule]:
    if schedule.pipeline == "iree":
        return [schedule]
    typical, is_aligned = {name: size for name, size, _ in expected.ranges}, expected.is_aligned is not False
    try:
        best, *others = pipelines.ranked(dialects.build(op), target, schedule, typical, is_aligned)
    except pipelines.Unsupported:
        return [schedule]
    limit = (*best.cost[:-1], best.cost[-1] * _NEARLY) if best.bound else best.cost
    return [best.schedule, *(x.schedule for x in others if x.cost <= limit)]
