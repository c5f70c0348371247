"""Checking a kernel against numpy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ck_mlir.api.kernel import Kernel
from ck_mlir.api.recording import Launch, record
from ck_mlir.dtypes import DType, as_dtype, f32, f64
from ck_mlir.errors import OperandError, VerificationError
from ck_mlir.ops.gemm import split_groups
from ck_mlir.ops.operands import as_tensor, flatten, is_scalar
from ck_mlir.runtime import list_devices, open_device
from ck_mlir.signature import Parameter, Role, TensorType, span
from ck_mlir.verification import reference as references
from ck_mlir.verification.intervals import Interval, convert, summation_error

_RAGGED_SIZES = {"m": 77, "n": 136, "k": 200}  # for sizes that are left to run time; any other is 3
_GROUPS = 3
_SHOWN = 4


@dataclass(frozen=True)
class Verification:
    """A check that passed. One that fails raises `VerificationError`."""

    device: str
    elements: int
    max_error: float  # the largest distance from numpy's float64 result, rounded to the result's type
    launches: tuple[Launch, ...]

    def __str__(self) -> str:
        where = "an instruction-level emulator, not hardware" if self.device.startswith("emulator") else "hardware"
        return (
            f"{self.elements} elements match numpy on {self.device} ({where}); largest difference {self.max_error:.3g}"
        )


def verify(
    kernel: Kernel,
    *arguments: Any,
    device: str = "auto",
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
    reference: Callable[..., Any] | None = None,
) -> Verification:
    """Run `kernel` into poisoned outputs, and compare them with numpy in float64.

    With no `arguments` the inputs are random, and `sizes` sets those left to run time. An AMD kernel runs on
    a GPU of its own kind if there is one, and otherwise on the emulator. A kernel from MLIR text needs a
    `reference`, which is given the inputs in float64.
    """
    if not isinstance(kernel, Kernel):
        raise OperandError(f"ck.verify takes a kernel from ck.compile, not a {type(kernel).__name__}.")
    if kernel._op is None and reference is None:
        raise OperandError(
            "numpy cannot read MLIR. Pass reference=, a function of the inputs, such as lambda a, b: a @ b."
        )
    signature, random = kernel._program.signature, np.random.default_rng(seed)
    if arguments:
        groups = split_groups(arguments) if signature.grouped else [arguments]
        inputs = [[_on_host(x) for x in flatten(group)] for group in groups]
    else:
        scalars = {p.name: _random(p, {}, random) for p in signature.scalars}
        inputs = [
            [
                scalars[p.name] if p.name in scalars else _random(p, _sizes(p, sizes, group), random)
                for p in signature.inputs
            ]
            for group in range(_GROUPS if signature.grouped else 1)
        ]
    olds = [_old_value(kernel, group, random) for group in inputs]
    device = _device_for(kernel, device)
    with record() as launches:
        outputs = _call(kernel, inputs, [None if old is None else old.copy() for old in olds], device)
    errors = []
    for group, old, results in zip(inputs, olds, outputs, strict=True):
        if reference:
            bounds = _from_function(reference, group, results)
        else:
            assert kernel._op
            bounds = references.expected(kernel._op, group, old)
        errors += [
            compare(p.name, x, bound, device) for p, x, bound in zip(signature.outputs, results, bounds, strict=True)
        ]
    return Verification(
        device, sum(x.size for results in outputs for x in results), max(errors, default=0), tuple(launches)
    )


def compare(name: str, result: np.ndarray, bounds: Interval, device: str) -> float:
    """The largest difference from the middle of the bounds. Raises if any element is outside them."""
    dtype, value = as_dtype(result.dtype), result.astype(np.float64)
    low, high = (np.broadcast_to(end, value.shape) for end in bounds)
    with np.errstate(invalid="ignore"):
        if not dtype.is_float:
            value = low + (value - low) % 2 ** (8 * dtype.size)  # integers wrap
        must_be_nan, unbounded = np.isnan(low) & np.isnan(high), np.isnan(low) != np.isnan(high)
        wrong = ~(((low <= value) & (value <= high)) | (must_be_nan & np.isnan(value)) | unbounded)
        middle = (low + high) / 2
        distance = np.abs(value - middle)
    if count := int(wrong.sum()):
        places = [tuple(map(int, np.unravel_index(i, wrong.shape))) for i in np.flatnonzero(wrong)[:_SHOWN]]
        shown = "; ".join(f"{name}{list(i)} is {value[i]:.8g}, not in [{low[i]:.8g}, {high[i]:.8g}]" for i in places)
        raise VerificationError(f"{count} of {value.size} elements of {name} differ from numpy on {device}: {shown}")
    return float(distance[np.isfinite(distance)].max(initial=0))


def _call(kernel: Kernel, inputs: Sequence[Sequence[Any]], outs: Sequence[Any], device: str) -> list[tuple[Any, ...]]:
    if kernel._program.signature.grouped:
        columns = [column[0] if is_scalar(column[0]) else list(column) for column in zip(*inputs, strict=True)]
        results = kernel._run(columns, None if outs[0] is None else list(outs), device, poison=True)
    else:
        results = [kernel._run(inputs[0], outs[0], device, poison=True)]
    return [x if isinstance(x, tuple) else (x,) for x in results]


def _device_for(kernel: Kernel, name: str) -> str:
    if name == "auto":
        present = [x.name for x in list_devices() if x.target == kernel.target]
        name = min(present, key=lambda x: x.startswith("emulator"), default="cuda")
    return open_device(name).name


def _on_host(value: Any) -> Any:
    if is_scalar(value):
        return value
    if not isinstance(array := as_tensor(value, "an argument"), np.ndarray):
        raise OperandError("ck.verify computes with numpy, so its arguments must be on the host.")
    return array


def _sizes(parameter: Parameter, given: Mapping[str, int] | None, group: int) -> dict[str, int]:
    names = [name for name in parameter.tensor.shape if isinstance(name, str)]
    return {
        name: (given or {}).get(name, _RAGGED_SIZES.get(name, 3) + 24 * group * (name in _RAGGED_SIZES))
        for name in names
    }


def _random(parameter: Parameter, sizes: Mapping[str, int], random: np.random.Generator) -> Any:
    kind, dtype = parameter.type, parameter.dtype
    if not isinstance(kind, TensorType):
        return float(random.uniform(0.5, 1.5)) if dtype.is_float else int(random.integers(1, 4))
    shape = kind.shape_at(sizes)
    if not kind.is_static:
        return _draw(dtype, shape, random)
    strides = kind.strides_at({})
    return np.ndarray(
        shape,
        dtype.numpy,
        _draw(dtype, (span(shape, strides),), random),
        0,
        [x * dtype.size for x in strides],
    )


def _draw(dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if dtype.is_float:
        return np.asarray(random.standard_normal(shape, np.float64 if dtype is f64 else np.float32)).astype(dtype.numpy)
    return np.asarray(random.integers(-128, 128, shape, np.int8)).astype(dtype.numpy)


def _old_value(kernel: Kernel, inputs: Sequence[Any], random: np.random.Generator) -> np.ndarray | None:
    signature = kernel._program.signature
    if signature.outputs[0].role is not Role.ACCUMULATE:
        return None
    tensors = [
        (p.tensor.shape, np.shape(x)) for p, x in zip(signature.inputs, inputs, strict=False) if p in signature.tensors
    ]
    sizes = {str(name): size for names, shape in tensors for name, size in zip(names, shape, strict=False)}
    return _draw(signature.outputs[0].dtype, signature.outputs[0].tensor.shape_at(sizes), random)


def _from_function(
    reference: Callable[..., Any], inputs: Sequence[Any], results: Sequence[np.ndarray]
) -> list[Interval]:
    """The function is opaque, so the bound is a sum's, on the scale of the whole result and the longest axis."""
    values = reference(*(x if is_scalar(x) else x.astype(np.float64) for x in inputs))
    values = values if isinstance(values, tuple) else (values,)
    if [np.shape(x) for x in values] != [x.shape for x in results]:
        raise OperandError(
            f"the reference gives shapes {[np.shape(x) for x in values]}, but the kernel {[x.shape for x in results]}."
        )
    terms = max((size for x in inputs for size in np.shape(x)), default=1)
    bounds = []
    for value, result in zip(values, results, strict=True):
        dtype, exact = as_dtype(result.dtype), Interval.exactly(value)
        scale = np.sqrt(np.mean(np.square(exact.low[np.isfinite(exact.low)]))) if result.size else 0
        margin = summation_error(terms, f64 if dtype is f64 else f32) * (np.abs(exact.low) + 4 * scale)
        bounds.append(convert(exact.widened(margin), f64, dtype) if dtype.is_float else exact)
    return bounds
