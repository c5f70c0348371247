"""How a `Signature` is written on a function, and read from one.

A function's tensors are logical: `tensor<MxKxf16>` whatever the memory holds. Argument attributes say
the rest, and each may be left out: `ck.name`, `ck.shape` (names for the `?` sizes), `ck.strides` and
`ck.offset` (constants or names), `ck.role` ("output" or "accumulate"), and `ck.dtype` (such as "u8" or
"bool" on an i8, since linalg's integers have no sign). A result that has no argument takes them too. The function's
`ck.promises` bound its run-time sizes, as in `{n = {multiple = 8, most = 4096}}`, or derive one from others, as in
`{half = {factors = ["n"], plus = 1, over = 2}}`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func

from ck_mlir.dtypes import as_dtype
from ck_mlir.errors import CompileError, OperandError
from ck_mlir.mlir import Operation, Type, element, integer, tensor
from ck_mlir.signature import (
    Extent,
    Parameter,
    Role,
    Signature,
    SizePromise,
    TensorType,
    checked_promises,
    packed_strides,
)

Notes = dict[str, Any]  # the attributes of an argument or a result


def _extent(extent: Extent) -> Any:
    return ir.StringAttr.get(extent) if isinstance(extent, str) else ir.IntegerAttr.get(integer(64), extent)


def extents_attribute(extents: Sequence[Extent]) -> Any:
    return ir.ArrayAttr.get(list(map(_extent, extents)))


def declare(name: str, signature: Signature) -> Operation:
    """An empty function that takes every parameter and returns the outputs."""

    def value_type(p: Parameter) -> Type:
        return tensor(p.type.shape, element(p.dtype)) if isinstance(p.type, TensorType) else element(p.type)

    def annotations(p: Parameter) -> Any:
        notes = {"ck.name": ir.StringAttr.get(p.name)}
        if p.dtype.name != p.dtype.mlir_name:
            notes["ck.dtype"] = ir.StringAttr.get(p.dtype.name)
        if p.role is not Role.INPUT:
            notes["ck.role"] = ir.StringAttr.get(p.role.value)
        if isinstance(p.type, TensorType):
            if not p.type.is_static:
                notes["ck.shape"] = extents_attribute(p.type.shape)
            if not p.type.is_static or p.type.strides != packed_strides(p.type.shape_at({})):
                notes["ck.strides"] = extents_attribute(p.type.strides)
            if p.type.offset:
                notes["ck.offset"] = _extent(p.type.offset)
        return ir.DictAttr.get(notes)

    function = func.FuncOp(name, (list(map(value_type, signature)), list(map(value_type, signature.outputs))))
    function.arg_attrs = ir.ArrayAttr.get(list(map(annotations, signature)))
    if signature.grouped:
        function.attributes["ck.grouped"] = ir.UnitAttr.get()
    if signature.promises:
        function.attributes["ck.promises"] = ir.DictAttr.get({x.name: _promise(x) for x in signature.promises})
    function.add_entry_block()
    return function


def update_type(function: Operation) -> None:
    """Give it the types of its block's arguments, and of the values that it returns."""
    block = function.regions[0].blocks[0]
    values = block.arguments, block.operations[len(block.operations) - 1].operands
    types = ir.FunctionType.get(*([x.type for x in side] for side in values))
    function.attributes["function_type"] = ir.TypeAttr.get(types)


def notes_on(function: Operation) -> tuple[list[Notes], list[Notes]]:
    """The attributes of each argument, and of each result."""

    def listed(key: str, count: int) -> list[Notes]:
        given = function.attributes[key] if key in function.attributes else [()] * count
        return [{note.name: note.attr for note in notes} for notes in given]

    types = function.attributes["function_type"].value
    return listed("arg_attrs", len(types.inputs)), listed("res_attrs", len(types.results))


def annotate(
    function: Operation, arguments: Sequence[Notes], results: Sequence[Notes], promises: Sequence[SizePromise]
) -> None:
    """Replace the attributes that `notes_on` gave, and add to the function's promises."""
    for key, listed in ("arg_attrs", arguments), ("res_attrs", results):
        function.attributes[key] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, listed)))
    old = function.attributes["ck.promises"] if "ck.promises" in function.attributes else ir.DictAttr.get()
    if promises and isinstance(old, ir.DictAttr):
        function.attributes["ck.promises"] = ir.DictAttr.get(
            {x.name: x.attr for x in old} | {x.name: _promise(x) for x in promises}
        )


def is_output(notes: Notes) -> bool:
    return "ck.role" in notes and getattr(notes["ck.role"], "value", None) != Role.INPUT.value


def names_in(notes: Notes) -> set[str]:
    """The run-time sizes, strides and offset of one tensor."""
    parts = (x for part in notes.values() for x in (part if isinstance(part, ir.ArrayAttr) else [part]))
    return {x.value for x in parts if isinstance(x, ir.StringAttr)}


def _promise(promise: SizePromise) -> Any:
    def attribute(value: int | tuple[str, ...]) -> Any:
        return extents_attribute(value) if isinstance(value, tuple) else _extent(value)

    return ir.DictAttr.get({name: attribute(value) for name, value in promise.stated.items()})


def _read_promises(function: Operation, symbols: Sequence[str]) -> tuple[SizePromise, ...]:
    if "ck.promises" not in function.attributes:
        return ()

    def value(attribute: Any) -> Any:
        return _extents(attribute) if isinstance(attribute, ir.ArrayAttr) else attribute.value

    with suppress(AttributeError, TypeError, ValueError):
        found = {
            x.name: {limit.name: value(limit.attr) for limit in x.attr} for x in function.attributes["ck.promises"]
        }
        return checked_promises([SizePromise(name, **limits) for name, limits in found.items()], symbols)
    raise CompileError(
        f"ck.promises must name run-time sizes ({', '.join(symbols) or 'there are none'}) and give positive "
        "integers, as in {n = {multiple = 8, most = 4096}}."
    )


def read_signature(function: Operation) -> Signature:
    """The function's parameters. Where no argument is an output, one is added for each result."""
    block = function.regions[0].blocks[0]
    notes, of_results = notes_on(function)
    parameters = [_parameter(f"arg{i}", x.type, notes[i]) for i, x in enumerate(block.arguments)]
    results = [value.type for value in block.operations[len(block.operations) - 1].operands]
    outputs = [x.type for x, p in zip(block.arguments, parameters, strict=True) if p.role is not Role.INPUT]
    if not results or not all(isinstance(result, ir.RankedTensorType) for result in results):
        raise CompileError("the function must return one or more tensors, and nothing else.")
    if outputs and outputs != results:
        raise CompileError("the arguments that have a ck.role must match the function's results, in order.")
    if not outputs:
        role = {"ck.role": ir.StringAttr.get("output")}
        parameters += [_parameter(f"out{i or ''}", result, of_results[i] | role) for i, result in enumerate(results)]
    if len({p.name for p in parameters}) < len(parameters):
        raise CompileError(f"the arguments' names must differ; they are {[p.name for p in parameters]}.")
    symbols = Signature(tuple(parameters)).symbols
    return Signature(tuple(parameters), "ck.grouped" in function.attributes, _read_promises(function, symbols))


@contextmanager
def _explaining(name: str, value_type: Type) -> Iterator[None]:
    try:
        yield
    except (OperandError, ValueError, AttributeError, TypeError) as error:
        raise CompileError(f"{name} of type {value_type} cannot be passed to a kernel: {error}") from None


def named_shape(name: str, value_type: Type, notes: Notes) -> tuple[Extent, ...]:
    with _explaining(name, value_type):
        shape = _extents(notes["ck.shape"]) if "ck.shape" in notes else tuple(value_type.shape)
        if tensor(shape, value_type.element_type) != value_type or any(isinstance(n, int) and n < 0 for n in shape):
            raise ValueError('its ck.shape must name each ? and repeat the other sizes, as in ["m", 64]')
    return shape


def _parameter(name: str, value_type: Type, notes: Notes) -> Parameter:
    with _explaining(name, value_type):
        name = _identifier(notes["ck.name"].value) if "ck.name" in notes else name
    with _explaining(name, value_type):
        role = Role(notes["ck.role"].value) if "ck.role" in notes else Role.INPUT
        is_tensor = isinstance(value_type, ir.RankedTensorType)
        stored = str(value_type.element_type if is_tensor else value_type)
        dtype = as_dtype(notes["ck.dtype"].value if "ck.dtype" in notes else stored)
        if dtype.mlir_name != stored:
            raise ValueError(f"{dtype} is held in {dtype.mlir_name}, not in {stored}")
        if dtype.bits < 8:
            raise ValueError("pack it into integers")
        if not is_tensor:
            return Parameter(name, dtype)
        shape = named_shape(name, value_type, notes)
        strides = _extents(notes["ck.strides"]) if "ck.strides" in notes else packed_strides(value_type.shape)
        if len(strides) != len(shape) or not ("ck.strides" in notes or all(isinstance(n, int) for n in shape[1:])):
            raise ValueError("ck.strides needs one entry per axis")
        offset = _extents([notes["ck.offset"]])[0] if "ck.offset" in notes else 0
    return Parameter(name, TensorType(dtype, shape, strides, offset), role)


def _extents(attributes: Any) -> tuple[Extent, ...]:
    extents = tuple(x.value for x in attributes)
    if not all(isinstance(x, str) or (isinstance(x, int) and x >= 0) for x in extents):
        raise ValueError(f"{list(extents)} must be names or non-negative integers")
    return tuple(_identifier(x) if isinstance(x, str) else x for x in extents)


def _identifier(name: str) -> str:
    # Names that start with an underscore are the generator's.
    if not (name.isascii() and name.isidentifier() and name[0] != "_"):
        raise ValueError(f"the name {name!r} must be a letter, then letters, digits or underscores")
    return name
