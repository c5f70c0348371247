"""Timing launches by the GPU's own clock.

Python takes longer to queue a small kernel than the GPU takes to run it. So the launches are captured in a graph,
which the driver replays with no gaps between them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_void_p

from ck_mlir.runtime.device import Device
from ck_mlir.runtime.memory import GpuMemory

_NON_BLOCKING = 1  # a stream that leaves other threads free to use the default one while it is captured
_RELAXED = 2  # a capture that forbids no call, as the garbage collector may free a buffer at any time
# The functions that CUDA's driver names differently from HIP.
_CUDA_NAMES = {
    "StreamCreateWithFlags": "StreamCreate",
    "StreamDestroy": "StreamDestroy_v2",
    "StreamBeginCapture": "StreamBeginCapture_v2",
    "EventCreateWithFlags": "EventCreate",
    "EventDestroy": "EventDestroy_v2",
}


def milliseconds_of(device: Device, queue: Callable[[int], object]) -> float:
    """The device time of the launches that `queue` puts on the stream that it is given. They run twice."""
    memory = device._memory
    assert isinstance(memory, GpuMemory)

    def call(name: str, *arguments: object) -> None:
        memory.library.call(name if memory.library.is_hip else _CUDA_NAMES.get(name, name), *arguments)

    with memory.current(), ExitStack() as cleanup:

        def create(name: str, destroy: str, *arguments: object) -> c_void_p:
            handle = c_void_p()
            call(name, ctypes.byref(handle), *arguments)
            cleanup.callback(call, destroy, handle)
            return handle

        stream, graph = create("StreamCreateWithFlags", "StreamDestroy", _NON_BLOCKING), c_void_p()
        call("StreamBeginCapture", stream, _RELAXED)
        try:
            queue(stream.value or 0)
        finally:
            call("StreamEndCapture", stream, ctypes.byref(graph))
            cleanup.callback(call, "GraphDestroy", graph)
        replay = create("GraphInstantiateWithFlags", "GraphExecDestroy", graph, ctypes.c_ulonglong(0))
        start, stop = (create("EventCreateWithFlags", "EventDestroy", 0) for _ in range(2))
        # The first replay keeps the GPU busy while the host submits the one that is timed.
        for event in start, stop:
            call("GraphLaunch", replay, stream)
            call("EventRecord", event, stream)
        call("EventSynchronize", stop)
        elapsed = ctypes.c_float()
        call("EventElapsedTime", ctypes.byref(elapsed), start, stop)
        return elapsed.value
