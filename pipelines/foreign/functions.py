"""Finds the one function that a module is about, and leaves it alone in the module, with its calls inlined."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.errors import CompileError
from ck_mlir.mlir import Operation
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.foreign import interfaces
from ck_mlir.pipelines.iree import build

_FUNCTIONS, _CALLS = ("func.func", "util.func"), ("func.call", "util.call")
_CONTAINERS = ("builtin.module", "hal.executable", "hal.executable.variant")
_LAUNCHES = ("flow.dispatch", "flow.dispatch.workgroups", "stream.cmd.dispatch", "hal.command_buffer.dispatch")
_MOST_INLINED = 20_000  # ops
_EARLIER_DUMP = (
    "the module is past IREE's global-optimization phase, so its linalg is cut into dispatches. Pass that phase or "
    "an earlier one, or one dispatch as --iree-hal-dump-executable-sources-to writes it."
)


def isolate(module: ir.Module) -> Operation:
    members = list(_members(module.operation))
    symbols = {_name(op): op for op in members if "sym_name" in op.attributes}
    function = _chosen([op for op in members if op.operation.name in _FUNCTIONS and len(op.regions[0].blocks)], members)
    _inline_calls(function, symbols)
    for op in queries.named(function, "util.global.load"):
        _inline_global(op, symbols)
    function = interfaces.on_tensors(function)
    module.body.append(function)
    for op in list(module.body.operations)[:-1]:
        if op.operation.name in (*_FUNCTIONS, *_CONTAINERS, "util.global", "util.initializer"):
            op.erase()
    for name in list(module.operation.attributes):
        del module.operation.attributes[name]
    return function


def _members(container: Operation) -> Iterator[Operation]:
    for op in (op for block in container.regions[0].blocks for op in block.operations):
        yield op
        if op.operation.name in _CONTAINERS:
            yield from _members(op)


def _name(op: Operation) -> str:
    return op.attributes["sym_name"].value_bytes.decode(errors="replace")


def _chosen(functions: list[Operation], members: list[Operation]) -> Operation:
    """It is not called, or only by the wrapper that IREE writes for a function that takes fences."""
    functions = [x for x in functions if "iree.benchmark" not in _shown(x, "iree.reflection")]  # they time a dispatch
    if any(queries.named(x, *_LAUNCHES) for x in functions) or any(op.operation.name == "vm.module" for op in members):
        raise CompileError(_EARLIER_DUMP)
    by_name = {_name(x): x for x in functions}
    called = {op.attributes["callee"].value for x in functions for op in queries.named(x, *_CALLS)}
    roots = [by_name.get(f"{_name(x)}$async", x) for x in functions if _name(x) not in called]
    public = [x for x in roots if '"private"' not in _shown(x, "sym_visibility")] or roots
    if len(public) == 1:
        return public[0]
    names = ", ".join(f"@{_name(x)}" for x in public[:4]) + ", ..." * (len(public) > 4)
    found = f"{len(public)}: {names}. Keep the one to compile" if public else "none"
    raise CompileError(f"the module must hold one function with a body that no other calls; it has {found}.")


def _shown(op: Operation, attribute: str) -> str:
    return str(op.attributes[attribute]) if attribute in op.attributes else ""


def _inline_calls(function: Operation, symbols: Mapping[str, Operation]) -> None:
    """MLIR's own inliner has no limit, and a few nested calls can stand for millions of ops."""
    waiting, count = queries.named(function, *_CALLS), 0
    while waiting:
        call = waiting.pop()
        name = call.attributes["callee"].value
        if name not in symbols or len(symbols[name].regions[0].blocks) != 1:
            raise CompileError(f"the function calls @{name}, which has no body or several blocks. Write it in place.")
        copy = symbols[name].operation.clone(ip=ir.InsertionPoint(function))
        if (count := count + len(list(queries.nested(copy)))) > _MOST_INLINED:
            raise CompileError(f"the calls of @{name} recurse, or come to over {_MOST_INLINED} ops. Use scf.for.")
        waiting += queries.named(copy, *_CALLS)
        for argument, operand in zip(queries.body_of(copy).arguments, call.operands, strict=True):
            argument.replace_all_uses_with(operand)
        for op in list(queries.body_of(copy).operations)[:-1]:
            op.move_before(call)
        build.replace(call, queries.yielded(copy))
        copy.erase()


def _inline_global(load: Operation, symbols: Mapping[str, Operation]) -> None:
    name = load.attributes["global"].value
    attributes = {key: symbols[name].attributes[key] for key in symbols[name].attributes}
    value = attributes.get("initial_value")
    if "is_mutable" in attributes or not isinstance(value, ir.DenseElementsAttr | ir.FloatAttr | ir.IntegerAttr):
        raise CompileError(f"the function reads the global @{name}, and a kernel has no state. Make it an argument.")
    with ir.InsertionPoint(load):
        build.replace(load, [mlir.create("arith.constant", load.results[0].type, value=value)])
