"""Arguments to check a kernel on: random ones, or the user's. Either way, one flat list per group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ck_mlir.dtypes import DType, f64
from ck_mlir.errors import OperandError
from ck_mlir.ops.gemm import split_groups
from ck_mlir.ops.operands import as_tensor, flatten, is_scalar
from ck_mlir.signature import Parameter, Role, Signature, TensorType, span

_RAGGED_SIZES = {"m": 77, "n": 136, "k": 200}  # for sizes that are left to run time; any other is 3
_GROUPS = 3


def given_inputs(signature: Signature, arguments: Sequence[Any]) -> list[list[Any]]:
    groups = split_groups(arguments) if signature.grouped else [arguments]
    return [[_on_host(x) for x in flatten(group)] for group in groups]


def random_inputs(signature: Signature, sizes: Mapping[str, int], random: np.random.Generator) -> list[list[Any]]:
    """Groups share their scalars, and differ in the sizes that are not given."""
    scalars = {p.name: random_argument(p, {}, random) for p in signature.scalars}
    return [
        [
            scalars[p.name] if p.name in scalars else random_argument(p, _sizes(p, sizes, group), random)
            for p in signature.inputs
        ]
        for group in range(_GROUPS if signature.grouped else 1)
    ]


def random_argument(parameter: Parameter, sizes: Mapping[str, int], random: np.random.Generator) -> Any:
    kind, dtype = parameter.type, parameter.dtype
    if not isinstance(kind, TensorType):
        return float(random.uniform(0.5, 1.5)) if dtype.is_float else int(random.integers(1, 4))
    shape = kind.shape_at(sizes)
    if not kind.is_static:
        return _draw(dtype, shape, random)
    strides = kind.strides_at({})
    memory = _draw(dtype, (span(shape, strides),), random)
    return np.ndarray(shape, dtype.numpy, memory, 0, [x * dtype.size for x in strides])


def old_value(signature: Signature, inputs: Sequence[Any], random: np.random.Generator) -> np.ndarray | None:
    """Something for the kernel to add to, if it accumulates."""
    if signature.outputs[0].role is not Role.ACCUMULATE:
        return None
    tensors = [
        (p.tensor.shape, np.shape(x)) for p, x in zip(signature.inputs, inputs, strict=False) if p in signature.tensors
    ]
    sizes = {str(name): size for names, shape in tensors for name, size in zip(names, shape, strict=False)}
    return _draw(signature.outputs[0].dtype, signature.outputs[0].tensor.shape_at(sizes), random)


def _on_host(value: Any) -> Any:
    if is_scalar(value):
        return value
    if not isinstance(array := as_tensor(value, "an argument"), np.ndarray):
        raise OperandError("ck.verify computes with numpy, so its arguments must be on the host.")
    return array


def _sizes(parameter: Parameter, given: Mapping[str, int], group: int) -> dict[str, int]:
    names = [name for name in parameter.tensor.shape if isinstance(name, str)]
    return {name: given.get(name, _RAGGED_SIZES.get(name, 3) + 24 * group * (name in _RAGGED_SIZES)) for name in names}


def _draw(dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if dtype.is_float:
        return np.asarray(random.standard_normal(shape, np.float64 if dtype is f64 else np.float32)).astype(dtype.numpy)
    return np.asarray(random.integers(-128, 128, shape, np.int8)).astype(dtype.numpy)
