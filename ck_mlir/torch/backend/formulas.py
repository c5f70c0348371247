"""Regions without a product. Each is traced into one fused function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx import Node, map_arg

from ck_mlir.dtypes import as_dtype, i32
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Op
from ck_mlir.ops.formula import Fused
from ck_mlir.ops.run_time_axes import loosened
from ck_mlir.signature import Parameter, TensorType
from ck_mlir.torch.backend import elementwise, nodes
from ck_mlir.torch.backend.nodes import Length, is_item, is_tensor, shape_of, value_of
from ck_mlir.torch.backend.regions import Region, Shapes
from ck_mlir.torch.backend.structured import RULES, Application
from ck_mlir.tracing import Function, Tape, Traced, guarded
from ck_mlir.tracing.steps import RunTimeLength, Shape
from ck_mlir.tracing.tape import real_for


def operands_of(node: Node) -> list[Node]:
    """The tensors and numbers that it computes with. A view's sizes are not among them: its result has those."""
    given = [*node.args, *node.kwargs.values()]
    is_view = nodes.is_view(node)
    return [x for x in node.all_input_nodes if nodes.tensors_of(x) or (not is_view and any(x is y for y in given))]


def obstacle(node: Node, is_general: bool = True) -> str | None:
    """Why it cannot be part of a fused function."""
    if not (node.target in RULES or elementwise.is_elementwise(node)):
        return "it has no kernel"
    try:
        trace([node], operands_of(node), [], {x: _shape(x, is_general) for x in operands_of(node)})
    except OperandError as error:
        return str(error).partition(". ")[0].partition("\n")[0].rstrip(".")
    return None


class FormulaRegion(Region):
    kind = "fuse"

    def __init__(self, members: Collection[Node], results: Sequence[Node], has_fixed_sizes: bool = False) -> None:
        """With `has_fixed_sizes` it is one operator, which gets a kernel for each size that it meets."""
        self.nodes, self.results, self._has_fixed_sizes = sorted(members), results, has_fixed_sizes
        self.arguments = list(dict.fromkeys(x for node in self.nodes for x in operands_of(node) if x not in members))
        tensors = [(i, shape_of(x)) for i, x in enumerate(self.arguments) if is_tensor(x)]
        # For each symbolic length, an argument and an axis that have it.
        self._origins = {n: (i, axis) for i, shape in tensors for axis, n in enumerate(shape) if isinstance(n, str)}
        self._shapes = list(map(shape_of, results))

    def shapes(self, values: Sequence[Any]) -> Shapes:
        if self._has_fixed_sizes:
            node, given = self.nodes[0], dict(zip(self.arguments, values, strict=True))
            made = node.target(*map_arg(node.args, lambda x: given[x].to("meta") if is_tensor(x) else given[x]))
            return [(made[x.args[1]] if is_item(x) else made).shape for x in self.results]
        if any(isinstance(n, str) and n not in self._origins for shape in self._shapes for n in shape):
            raise OperandError("a result has a symbolic size that no operand has.")
        sizes = {n: values[i].shape[axis] for n, (i, axis) in self._origins.items()}
        return [[sizes.get(n, n) for n in shape] for shape in self._shapes]  # type: ignore[arg-type]

    def describe(self, inputs: Sequence[Any], outputs: Sequence[Any], is_general: bool) -> Op:
        is_general = is_general and not self._has_fixed_sizes
        # Sizes are named by their order, so that the layers of a model come to equal ops.
        names = {n: RunTimeLength((f"size{i}",)) for i, n in enumerate(self._origins)} if is_general else {}

        def shape(node: Node, given: TensorType) -> Shape:
            return tuple(names.get(n, m) for n, m in zip(shape_of(node), given.shape_at({}), strict=True))  # type: ignore[arg-type]

        def typed(name: str, node: Node, given: TensorType) -> TensorType:
            tensor = loosened(Parameter(name, given), shape(node, given))
            return _with_symbolic_layout(name, node, tensor) if is_general else tensor

        given = dict(zip(self.arguments, inputs, strict=True))
        shapes = {x: shape(x, y) for x, y in given.items() if is_tensor(x)}
        if not shapes:
            raise OperandError("it reads no tensor.")
        function = trace(self.nodes, self.arguments, self.results, shapes)
        parameters = (
            Parameter(f"arg{i}", typed(f"arg{i}", x, y) if is_tensor(x) else function.steps[i].dtype)
            for i, (x, y) in enumerate(given.items())
        )
        results = (typed(f"out{i or ''}", x, y) for i, (x, y) in enumerate(zip(self.results, outputs, strict=True)))
        return Fused(tuple(parameters), function, tuple(results))


def _with_symbolic_layout(name: str, node: Node, tensor: TensorType) -> TensorType:
    """A slice may have a symbolic stride or start where it has no symbolic length."""
    value = value_of(node)
    pairs = enumerate(zip(tensor.strides, nodes.lengths(value.stride()), tensor.shape, strict=True))
    strides = tuple(f"{name}_stride{i}" if isinstance(x, str) and n != 1 else own for i, (own, x, n) in pairs)
    return replace(
        tensor, strides=strides, offset=f"{name}_offset" if nodes.varies([value.storage_offset()]) else tensor.offset
    )


def _shape(node: Node, is_general: bool) -> Shape:
    if not is_tensor(node):
        return ()
    fixed = tuple(map(nodes.hint, value_of(node).shape))
    return tuple(RunTimeLength((n,)) if isinstance(n, str) else n for n in shape_of(node)) if is_general else fixed


def trace(
    members: Sequence[Node], arguments: Sequence[Node], results: Sequence[Node], shapes: Mapping[Node, Shape]
) -> Function:
    dtypes = {x: as_dtype(value_of(x).dtype) for x in arguments if is_tensor(x)}
    tape = Tape(real_for(list(dtypes.values())))
    values: dict[Node, Any] = {}
    for x in arguments:
        number_type = tape.real if isinstance(value_of(x), torch.SymFloat | float) else i32
        values[x] = tape.argument(dtypes.get(x, number_type), shapes.get(x, ()))
        values[x].is_weak = x not in dtypes
    sizes = {
        n: own for x in dtypes for n, own in zip(shape_of(x), values[x].lengths, strict=True) if isinstance(n, str)
    }

    def evaluate() -> None:
        for node in members:
            values[node] = _evaluate(tape, node, values.get, sizes)

    guarded(evaluate, "it cannot be traced", "")
    return Function(tuple(tape.steps), tuple(values[x].position for x in results)).simplified()


def _evaluate(tape: Tape, node: Node, lookup: Callable[[Node], Any], sizes: Mapping[str, Any]) -> Any:
    if is_item(node):
        return lookup(node.args[0])[node.args[1]]

    def known(shape: Sequence[Length]) -> tuple[Any, ...]:
        if any(isinstance(n, str) and n not in sizes for n in shape):
            raise OperandError("its result has a symbolic size that no operand has.")
        return tuple(tape.size(sizes[n]) if isinstance(n, str) else n for n in shape)

    def argument(x: Node) -> Any:
        return _Unknown() if (value := lookup(x)) is None else value

    expected = nodes.tensors_of(node)
    if node.target in RULES:
        named = {"x" if name in ("self", "input") else name: x for name, x in nodes.bound(node).items()}
        result_shape = functools.partial(known, nodes.lengths(expected[0].shape))
        use = Application(
            **map_arg(named, argument), tape=tape, result_type=as_dtype(expected[0].dtype), result_shape=result_shape
        )
        found = RULES[node.target](use)
    else:
        found = elementwise.compute(tape, node, *map_arg((node.args, node.kwargs), argument))

    def as_expected(x: Traced, tensor: Any) -> Any:
        if x.nominal is not (dtype := as_dtype(tensor.dtype)):
            x = elementwise.converted(x, dtype)
        return np.broadcast_to(x, known(nodes.lengths(tensor.shape))) if elementwise.is_elementwise(node) else x

    if isinstance(found, Traced):
        return as_expected(found, expected[0])
    return [as_expected(x, tensor) for x, tensor in zip(found, expected, strict=True)]


class _Unknown:
    """A symbolic size where a rule wants a fixed one."""

    def __index__(self) -> int:
        raise OperandError("it needs a fixed size, and has a symbolic one.")
