"""Any reshape, as a collapse of the axes that it regroups and then an expansion of them."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler.dialects import tensor

from ck_mlir.dialects import tensors
from ck_mlir.mlir import Value
from ck_mlir.tracing.steps import Length, Shape, product, reshape_groups


def reshape(value: Value, source: Shape, target: Shape, size: Callable[[Length], int | Value]) -> Value:
    """`size` gives a length as a number, or as a value if it is left to run time."""
    if source == target:
        return value
    groups = reshape_groups(source, target) if source and target else []
    element = value.type.element_type
    if len(groups) < len(source):
        merged = [product([source[axis] for axis in old]) for old, _ in groups]
        value = tensor.collapse_shape(tensors.type_of(merged, element), value, [old for old, _ in groups])
    if len(groups) < len(target):
        static, dynamic = tensors.mixed(list(map(size, target)))
        value = tensor.expand_shape(
            tensors.type_of(target, element), value, [new for _, new in groups], dynamic, static
        )
    return value
