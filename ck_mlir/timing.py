"""How long a kernel takes on its device. What is timed is the very binary that a call runs."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from ck_mlir.api.kernel import Kernel
from ck_mlir.errors import DeviceError, OperandError
from ck_mlir.launch.staged import StagedCall
from ck_mlir.pipelines.program import as_words
from ck_mlir.runtime import Buffer, open_device, stopwatch

MAX_REPEATS = 1000  # each is a node of a graph


def time_kernel(
    kernel: Kernel, arguments: Sequence[Any], *, out: Any = None, device: str, warmup: int = 5, repeats: int = 50
) -> float:
    """Milliseconds per call: the mean of `repeats` calls, after at least `warmup` others.

    The `tiled` pipeline's kernels are timed by the GPU. Only IREE can launch the others, so the host times them, and
    the figure includes IREE's cost of a call. Host tensors are copied to the device beforehand. What `out` holds
    afterwards is unspecified.
    """
    if not (warmup >= 0 and 1 <= repeats <= MAX_REPEATS):
        raise OperandError(f"cannot time {repeats} launches after {warmup}. Use 1 to {MAX_REPEATS}, after 0 or more.")
    if (opened := open_device(device)).kind == "emulator":
        raise DeviceError(f"{opened.name} has no time, only counts (see ck.record). Time the kernel on hardware.")
    staged = kernel._run.stage(arguments, out, device)
    for _ in range(max(warmup, 1)):  # the first also loads the module
        staged.run()
    has_launches = any(invocation.entry.dispatches for invocation in staged.invocations)
    return (_by_device if has_launches else _by_host)(staged, repeats) / repeats


def _by_device(staged: StagedCall, repeats: int) -> float:
    calls = []
    for entry, sizes, values in staged.invocations:
        numbers = [value.address if isinstance(value, Buffer) else value for value in values]
        calls.append((staged.loaded.launches(entry, sizes), as_words(entry.arguments, numbers)))

    def queue(stream: int) -> None:
        for launches, words in calls * repeats:
            launches.queue(stream, words, wait=False)

    return stopwatch.milliseconds_of(staged.loaded.device, queue)


def _by_host(staged: StagedCall, repeats: int) -> float:
    start = perf_counter()
    for _ in range(repeats):
        staged.run()
    return (perf_counter() - start) * 1e3
