"""The labels of a product's axes, as in einsum, and leaving the axes with some labels to run time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ck_mlir.errors import OperandError
from ck_mlir.ops.operands import Operand
from ck_mlir.ops.quantized import Quantized
from ck_mlir.signature import Parameter, Signature, SizePromise, TensorType

Labels = tuple[str, ...]
BROADCAST = ""  # the label of an axis of size 1 that is repeated
FIXED = "_"  # and of one that is never left to run time


def broadcast_labels(shape: Sequence[object], full: Sequence[object], labels: Labels) -> Labels:
    """The labels of a tensor that is broadcast to one of shape `full`."""
    skipped = len(full) - len(shape)
    axes = zip(shape, full[skipped:], labels[skipped:], strict=True)
    return tuple(label if size == whole else BROADCAST for size, whole, label in axes)


def matmul_labels(a: Operand, b: Operand, names: Sequence[str] = "ab") -> tuple[Labels, Labels, Labels]:
    shapes = f"{names[0]} has shape {a.shape} and {names[1]} has shape {b.shape}"
    if not a.shape or not b.shape:
        raise OperandError(f"{shapes}; each needs at least one axis.")
    a_own, b_own = ("m", "k")[-len(a.shape) :], ("k", "n")[: len(b.shape)]
    if a.shape[-1] != b.shape[-len(b_own)]:
        sizes = f"K is {a.shape[-1]} in {names[0]} but {b.shape[-len(b_own)]} in {names[1]}"
        raise OperandError(f"{shapes}: {sizes}. Pass {names[1]} as [K, N]; {_how_to_turn(a, b, names[1])}.")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise OperandError(f"{shapes}, whose batch axes do not broadcast; each must match or be 1.") from None
    leading = tuple(f"b{i}" for i in range(len(batch)))
    a_batch, b_batch = (broadcast_labels(x.shape[:-2], batch, leading) for x in (a, b))
    return (*a_batch, *a_own), (*b_batch, *b_own), (*leading, *a_own[:-1], *b_own[1:])


def _how_to_turn(a: Operand, b: Operand, name: str) -> str:
    if any(isinstance(x, Quantized) and x.spreads[0].packing for x in (a, b)):
        return "a packed operand's shape counts its 4-bit numbers, along the axis= of ck.packed"
    return "transposing its data and scales makes no copy" if isinstance(b, Quantized) else f"{name}.T makes no copy"


def parse_subscripts(subscripts: str, a: Operand, b: Operand) -> tuple[Labels, Labels, Labels]:
    match = (
        re.fullmatch(r"([a-zA-Z]*),([a-zA-Z]*)->([a-zA-Z]*)", "".join(subscripts.split()))
        if isinstance(subscripts, str)
        else None
    )
    if not match:
        raise OperandError(f"subscripts {subscripts!r} must be letters in the form 'gmk,gnk->mgn'.")
    for name, operand, letters in zip("ab", (a, b), match.groups(), strict=False):
        if len(letters) != len(operand.shape):
            raise OperandError(f"{name} has shape {operand.shape}, but {len(letters)} subscripts {letters!r}.")
    for letter in sorted(set("".join(match.groups()))):
        counts = [letters.count(letter) for letters in match.groups()]
        if max(counts) > 1 or sum(counts) < 2:
            raise OperandError(
                f"subscript {letter!r} of {subscripts!r} must be in two or three of the tensors, once in each."
            )
    return tuple(match[1]), tuple(match[2]), tuple(match[3])


def with_any_alignment(signature: Signature, narrow: Sequence[Parameter]) -> Signature:
    """With the promise that no variant needs to align the sizes which only the `narrow` tensors would ask for."""
    if not narrow:
        return signature
    others = [p.tensor for p in signature.tensors if p not in narrow]
    aligned = {x for tensor in others for x in (*tensor.strides, tensor.offset)}
    aligned |= {n for x in others for n, stride in zip(x.shape, x.strides, strict=True) if stride == 1}
    return replace(signature, promises=tuple(SizePromise(x, 1) for x in sorted(set(signature.symbols) - aligned)))


def loosened_operand(operand: Operand, name: str, axes: Labels, letters: str) -> Operand:
    def own(number: int, x: Any) -> Any:
        if isinstance(operand, Quantized) and isinstance(x, TensorType):
            return with_symbols(x, operand.labels_of(number, axes, FIXED), letters, f"{name}{number or ''}")
        return loosened_input(x, f"{name}{number or ''}", operand.tensor, axes, letters)

    return replace(operand, inputs=tuple(own(i, x) for i, x in enumerate(operand.inputs)))


def loosened_input(x: Any, name: str, full: TensorType, axes: Labels, letters: str) -> Any:
    is_tensor = isinstance(x, TensorType)
    return with_symbols(x, broadcast_labels(x.shape, full.shape, axes), letters, name) if is_tensor else x


def with_symbols(tensor: TensorType, axes: Labels, letters: str, name: str) -> TensorType:
    """Leave axes to run time, and with them the offset and all strides but the contiguous one."""
    dynamic = {label for label in axes if label and label[0] in letters}
    if not dynamic:
        return tensor
    contiguous = max((i for i, stride in enumerate(tensor.strides) if stride == 1 and axes[i]), default=None)
    return TensorType(
        tensor.dtype,
        tuple(label if label in dynamic else size for label, size in zip(axes, tensor.shape, strict=True)),
        tuple(1 if i == contiguous else f"{name}_stride{i}" if label else 0 for i, label in enumerate(axes)),
        f"{name}_offset",
    )
