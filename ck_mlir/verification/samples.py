"""Arguments to check a kernel on: random ones, or the user's. Either way, one flat list per group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ck_mlir.dtypes import DType, boolean, e8m0, f64
from ck_mlir.errors import OperandError
from ck_mlir.ops.gemm import split_groups
from ck_mlir.ops.operands import as_tensor, flatten, is_scalar
from ck_mlir.signature import Parameter, Role, Signature, TensorType, span

Extents = Mapping[str, int]  # the run-time sizes, and perhaps the strides

# A walk over these and back to 0 or 3 takes steps of 1 to 8, which every element type holds.
_STOPS = np.array([-4, -2, -1, 1, 2, 4], np.int8)
LONGEST_STEP = 8


def given_inputs(signature: Signature, arguments: Sequence[Any]) -> list[list[Any]]:
    groups = split_groups(arguments) if signature.grouped else [arguments]
    return [[_on_host(x) for x in flatten(group)] for group in groups]


def random_inputs(signature: Signature, groups: Sequence[Extents], random: np.random.Generator) -> list[list[Any]]:
    """Groups share their scalars."""
    scalars = {p.name: random_argument(p, {}, random) for p in signature.scalars}
    return [
        [scalars[p.name] if p.name in scalars else random_argument(p, extents, random) for p in signature.inputs]
        for extents in groups
    ]


def random_argument(parameter: Parameter, extents: Extents, random: np.random.Generator) -> Any:
    kind, dtype = parameter.type, parameter.dtype
    if not isinstance(kind, TensorType):
        return float(random.uniform(0.5, 1.5)) if dtype.is_float else int(random.integers(1, 4))
    shape = kind.shape_at(extents)
    if not _has_strides(kind, extents):
        return _draw(dtype, shape, random)
    strides = kind.strides_at(extents)
    memory = _draw(dtype, (span(shape, strides),), random)
    return np.ndarray(shape, dtype.numpy, memory, 0, [x * dtype.size for x in strides])


def outputs(
    signature: Signature, extents: Extents, random: np.random.Generator, are_read: bool
) -> list[np.ndarray | None]:
    """What to pass as out=: something to start from, a tensor with the chosen strides, or None for a new one."""

    def is_passed(p: Parameter) -> bool:
        has_sizes = all(isinstance(x, int) or x in extents for x in p.tensor.shape)
        is_laid_out = not p.tensor.is_static and _has_strides(p.tensor, extents)
        return has_sizes and (are_read or is_laid_out or p.role is Role.ACCUMULATE)

    return [random_argument(p, extents, random) if is_passed(p) else None for p in signature.outputs]


def sizes_of(signature: Signature, inputs: Sequence[Any]) -> dict[str, int]:
    """The run-time sizes that these inputs have."""
    tensors = [(p.tensor, x) for p, x in zip(signature.inputs, inputs, strict=False) if p in signature.tensors]
    axes = (axis for tensor, x in tensors for axis in zip(tensor.shape, np.shape(x), strict=False))
    return signature.completed({name: size for name, size in axes if isinstance(name, str)})


def longest_axis(inputs: Sequence[Any]) -> int:
    return max((size for x in inputs for size in np.shape(x)), default=1)


def refilled(like: Any, values: Any) -> Any:
    """One of our inputs with other values. It keeps its type and its strides."""
    if is_scalar(like):
        return type(like)(values)
    strides = [stride // like.itemsize for stride in like.strides]
    array = np.ndarray(like.shape, like.dtype, np.zeros(span(like.shape, strides), like.dtype), 0, like.strides)
    array[...] = values
    return array


def small_integers(like: Any) -> Any:
    """Random numbers turned into 1, 2 or 3, with their signs."""
    values = np.asarray(like).astype(np.float32)
    return refilled(like, np.copysign(1 + np.floor(4 * np.abs(values)) % 3, values))


def cancelling(shape: Sequence[int], total: Any, random: np.random.Generator) -> np.ndarray:
    """Random small integers, none of them zero, whose sum along the last axis is `total`: 0 or 3.

    They are the steps of a walk that never strays far. So any run of them has a small sum too, and even a narrow
    type shows one that is missing.
    """
    moves = random.integers(1, len(_STOPS), shape, np.int8)
    walk = _STOPS[np.cumsum(moves, axis=-1, dtype=np.int64) % len(_STOPS)]
    walk[..., -1:] = np.asarray(total)[..., None]
    return np.diff(walk, prepend=np.int8(0))


def _has_strides(tensor: TensorType, extents: Extents) -> bool:
    return all(isinstance(x, int) or x in extents for x in tensor.strides)


def _on_host(value: Any) -> Any:
    if is_scalar(value):
        return value
    if not isinstance(array := as_tensor(value, "an argument"), np.ndarray):
        raise OperandError("ck.verify computes with numpy, so its arguments must be on the host.")
    return array


def _draw(dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if dtype is e8m0:
        return np.asarray(random.integers(125, 130, shape, np.uint8)).view(dtype.numpy)
    if dtype.is_float:
        return np.asarray(random.standard_normal(shape, np.float64 if dtype is f64 else np.float32)).astype(dtype.numpy)
    values = np.asarray(random.integers(-128, 128, shape, np.int8))
    return (
        values < 0 if dtype is boolean else (values.view(np.uint8) if dtype.is_unsigned else values).astype(dtype.numpy)
    )
