"""How long a kernel takes on its device.

A blocking call costs tens of microseconds on the host, more than many kernels take. So the module is compiled
again with every launch repeated back to back, and a call of the plain module is subtracted from a call of that one.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from ck_mlir import compiler
from ck_mlir.api.kernel import Kernel
from ck_mlir.dlpack import TensorView
from ck_mlir.errors import DeviceError, OperandError
from ck_mlir.ops.operands import as_tensor, flatten, is_scalar, tensor_type
from ck_mlir.runtime import Device, open_device
from ck_mlir.signature import ALIGNMENT, Parameter

MAX_REPEATS = 1000  # each is a command in the module
_LONG_CALL_MS = 20  # beside this, the host's share is under one per cent
_MOST_SAMPLES, _SAMPLING_MS = 9, 100


def time_kernel(
    kernel: Kernel, arguments: Sequence[Any], *, out: Any = None, device: str, warmup: int = 5, repeats: int = 50
) -> float:
    """Milliseconds of device time per call: the mean of `repeats` launches, after `warmup` others.

    Host tensors are copied to the device beforehand. What `out` holds afterwards is unspecified.
    """
    if not (warmup >= 0 and 1 <= repeats <= MAX_REPEATS):
        raise OperandError(f"cannot time {repeats} launches after {warmup}. Use 1 to {MAX_REPEATS}, after 0 or more.")
    opened = open_device(device)
    if opened.kind == "emulator":
        raise DeviceError(f"{opened.name} has no time, only counts (see ck.record). Time the kernel on hardware.")
    results = kernel(*arguments, out=out, device=device)  # checks the arguments, and makes the outputs
    inputs, outputs = _resident_call(kernel, arguments, results, opened)

    plain = functools.partial(kernel, *inputs, out=outputs, device=device)
    if min(_milliseconds(plain) for _ in range(max(warmup, 1))) > _LONG_CALL_MS:
        return statistics.mean(_milliseconds(plain) for _ in range(repeats))

    repeated = functools.partial(repeating(kernel, 1 + repeats), *inputs, out=outputs, device=device)
    repeated()  # loads the module
    whole = _milliseconds(repeated)
    samples = min(1 + int(_SAMPLING_MS / whole), _MOST_SAMPLES)
    extra = statistics.median(_milliseconds(repeated) - _milliseconds(plain) for _ in range(samples))
    # Where the host's noise swamps a few short launches, an upper bound is better than a time that beats all others.
    return extra / repeats if extra > 0 else whole / (1 + repeats)


def _milliseconds(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return (perf_counter() - start) * 1e3


def repeating(kernel: Kernel, count: int) -> Kernel:
    """The same machine code, launched `count` times per call."""
    program = kernel._program
    flags = (*program.flags, f"--iree-hal-benchmark-dispatch-repeat-count={count}")
    return Kernel(kernel._op, kernel.mlir, program, compiler.compile_module(program.module, flags))


def _resident_call(kernel: Kernel, arguments: Sequence[Any], results: Any, device: Device) -> tuple[list[Any], Any]:
    """The arguments and `out=` of a call that copies nothing.

    Tensors of torch or CuPy become bare views too, or the call would bypass the module that repeats its launches.
    """
    signature = kernel._program.signature
    inputs = [_resident(x, p, device) for x, p in zip(flatten(arguments), signature.inputs, strict=True)]
    results = results if isinstance(results, tuple) else (results,)
    outputs = tuple(_resident(x, p, device) for x, p in zip(results, signature.outputs, strict=True))
    return inputs, outputs if len(outputs) > 1 else outputs[0]


def _resident(value: Any, parameter: Parameter, device: Device) -> Any:
    if isinstance(value, list | tuple):  # one tensor per group
        return [_resident(x, parameter, device) for x in value]
    if is_scalar(value):
        return value
    tensor = as_tensor(value, parameter.name)
    if not isinstance(tensor, np.ndarray) or not tensor.size:
        return tensor
    layout = parameter.tensor if parameter.tensor.is_static else tensor_type(tensor, parameter.name)
    dtype, strides = layout.dtype, layout.strides_at({})
    start = int(layout.offset) * dtype.size
    image = np.zeros(max(layout.span_at({}) * dtype.size, ALIGNMENT), np.uint8)
    np.ndarray(tensor.shape, dtype.numpy, image, start, [x * dtype.size for x in strides])[...] = tensor
    buffer = device.upload(image)
    view = TensorView(buffer.address + start, tensor.shape, strides, dtype, device.name, False, buffer)
    return view.as_numpy() if device.kind == "cpu" else view
