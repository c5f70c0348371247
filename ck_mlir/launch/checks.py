"""Checking a call's arguments against a program, and choosing the entry that serves them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ck_mlir import dlpack
from ck_mlir.errors import OperandError
from ck_mlir.launch.binding import Binding, Given, bind, scalar_bits
from ck_mlir.ops.operands import Tensor, as_tensor, is_scalar, tensor_type
from ck_mlir.pipelines.program import Entry, Program, widest_grid
from ck_mlir.signature import MAX_EXTENT, Role, Signature, TensorType

_REMEMBERED_BINDINGS = 256


@dataclass
class CheckedCall:
    """One set of arguments that fits the signature, with its outputs made. A grouped call has one per group."""

    results: list[Any]  # as the caller gets them
    tensors: list[Tensor]  # in the signature's order, as are the layouts of the binding
    binding: Binding
    scalars: dict[str, int]  # the bits of each
    has_work: bool  # false if every output is empty
    given: Collection[str]  # the names of the tensors that the caller passed


class CallChecker:
    def __init__(self, program: Program) -> None:
        self._program, self._signature = program, program.signature
        self._bind = functools.lru_cache(_REMEMBERED_BINDINGS)(self._checked_binding)

    def check(self, arguments: Sequence[Any], out: Any) -> CheckedCall:
        signature, outs = self._signature, outputs_in(out, self._signature)
        if len(arguments) != len(signature.inputs):
            names = ", ".join(p.name for p in signature.inputs)
            raise OperandError(f"this kernel takes {len(signature.inputs)} arguments ({names}), not {len(arguments)}.")
        if len(outs) != len(signature.outputs) or any(isinstance(x, list) or is_scalar(x) for x in outs):
            raise OperandError(
                f"out must be {len(signature.outputs)} tensor(s): {', '.join(str(p.type) for p in signature.outputs)}."
            )
        values = dict(zip((p.name for p in (*signature.inputs, *signature.outputs)), (*arguments, *outs), strict=True))
        tensors = {
            p.name: as_tensor(values[p.name], p.name)
            for p in signature.tensors
            if p.role is Role.INPUT or values[p.name] is not None
        }
        given = {name: Given(tensor_type(x, name), isinstance(x, np.ndarray)) for name, x in tensors.items()}
        binding, has_work = self._bind(tuple(given.get(p.name) for p in signature.tensors))
        for parameter, layout in zip(signature.tensors, binding.layouts, strict=True):
            if parameter.name not in tensors:
                # Results are of the kind of the first tensor on a GPU, or else of the first tensor.
                example = values[min(given, key=lambda name: given[name].is_on_host)] if given else None
                values[parameter.name] = new_result(example, layout)
                tensors[parameter.name] = as_tensor(values[parameter.name], parameter.name)
        return CheckedCall(
            [values[p.name] for p in signature.outputs],
            [tensors[p.name] for p in signature.tensors],
            binding,
            {p.name: scalar_bits(p, values[p.name]) for p in signature.scalars},
            has_work,
            given,
        )

    def _checked_binding(self, tensors: tuple[Given | None, ...]) -> tuple[Binding, bool]:
        binding, limit, has_work = bind(self._signature, tensors), self._program.max_dynamic_bytes, False
        for parameter, layout in zip(self._signature.tensors, binding.layouts, strict=True):
            size = layout.span_at({}) * layout.dtype.size
            if limit and size > limit and not parameter.tensor.is_static:
                raise OperandError(
                    f"{parameter.name} spans {size} bytes; with run-time sizes the limit is {limit}. "
                    "Compile for these sizes, without dynamic= or groups."
                )
            has_work |= parameter.role is not Role.INPUT and size > 0
        return binding, has_work


def outputs_in(out: Any, signature: Signature) -> Sequence[Any]:
    """One item per output, None where it is to be made. An `out=` that is no tuple is the first."""
    return out if isinstance(out, tuple) else [out, *[None] * (len(signature.outputs) - 1)]


def choose_entry(program: Program, calls: Sequence[CheckedCall]) -> Entry:
    """The first entry that takes all the calls. Only one that asks for nothing takes empty axes."""
    has_elements = all(0 not in layout.shape for call in calls for layout in call.binding.layouts)
    for entry in program.entries:
        if not (entry.multiples or entry.regions) or (
            has_elements and all(entry.takes(x.binding.sizes) for x in calls)
        ):
            return entry
    raise OperandError(f"no variant of this kernel takes {calls[0].binding.sizes}. Compile its op again.")


def check_limits(program: Program, entry: Entry, sizes: Mapping[str, int]) -> None:
    if (count := max((x.evaluate(sizes) for x in entry.counters), default=0)) > MAX_EXTENT:
        raise OperandError(f"this call has {count} rows, tiles or steps; the limit is {MAX_EXTENT}. Split it.")
    for dispatch in entry.dispatches:
        # Only a kernel that was saved in version 1 of the format can be unprepared for so long a grid.
        limit = widest_grid(program.target, dispatch.threads)
        if dispatch.grid_width is None and dispatch.grid.high > limit and dispatch.grid.evaluate(sizes) > limit:
            raise OperandError(
                f"this call needs {dispatch.grid.evaluate(sizes)} workgroups, and this saved kernel can launch "
                f"{limit}. Compile kernel.mlir again, or split the call."
            )


def new_result(example: Any, layout: TensorType) -> Any:
    shape, strides = layout.shape_at({}), layout.strides_at({})
    example = example if hasattr(example, "__dlpack__") else np.empty(0)
    if layout.offset and isinstance(as_tensor(example, "the input"), dlpack.TensorView):
        raise OperandError(f"the kernel was compiled for an out= at offset {layout.offset}. Pass such a tensor.")
    try:
        return dlpack.empty_like(example, shape, strides, layout.dtype)
    except (MemoryError, ValueError):
        raise OperandError(f"there is not enough memory for the result, {layout}. Split the call.") from None
