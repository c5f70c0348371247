"""Scalars outside any linalg op. IREE's host code has integers alone, so the rest become tensors of rank 0."""

from __future__ import annotations

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.elements import ElementReader
from ck_mlir.pipelines.iree.scalar import Scalar

# What the host computes, if its operands are there too. Sizes are made of these.
_ON_HOST = {
    *(f"arith.{x}i" for x in ("add", "sub", "mul", "and", "or", "xor", "cmp", "mins", "maxs", "minu", "maxu")),
    *(f"arith.{x}i" for x in ("divs", "divu", "rems", "remu", "ceildivs", "ceildivu", "floordivs", "shl", "shru")),
    *("arith.select", "arith.index_cast", "affine.apply", "affine.min", "affine.max"),
}
_HOST_TYPES = ("index", "i64", "i32", "i1")


def carry_in_tensors(module: ir.Module) -> None:
    """Loops and branches over tensors run on the host, so the floats that they carry are wrapped."""

    def needs_wrapping(value: Value) -> bool:
        return not queries.is_tensor(value) and str(value.type) not in _HOST_TYPES

    for op in filter(queries.is_host_control, list(queries.on_host(mlir.only_function(module)))):
        blocks = [block for region in op.regions for block in region.blocks]
        for giver in (op, *(block.operations[len(block.operations) - 1] for block in blocks)):
            for number, value in enumerate(giver.operands):
                if needs_wrapping(value):
                    with ir.InsertionPoint(giver):
                        giver.operands[number] = build.tabulate([], value.type, lambda _, x=value: Scalar(x))  # type: ignore[misc]
        for value in filter(needs_wrapping, (*op.results, *(x for block in blocks for x in block.arguments))):
            uses = queries.users(value)
            value.set_type(mlir.tensor([], value.type))
            _read_at(uses, value)


def _read_at(uses: list[tuple[Operation, int]], tensor: Value) -> None:
    for user, operand in uses:
        with ir.InsertionPoint(user):
            user.operands[operand] = build.extract(tensor, []).value


def lift(module: ir.Module) -> None:
    """Compute in kernels what the host cannot. It reads back those that decide a size, a loop or a branch."""
    operations = list(queries.on_host(mlir.only_function(module)))
    lifted: dict[Value, Value] = {}
    for op in operations:
        if not _belongs_in_kernel(op, lifted):
            continue
        with ir.InsertionPoint(op):
            for number, result in enumerate(op.results):
                copy = build.tabulate([], result.type, lambda _, op=op, n=number: ElementReader().copy(op)[n])  # type: ignore[misc]
                lifted[result] = copy
    moved = list(dict.fromkeys(value.owner for value in lifted))
    for op in reversed(moved):
        for value in op.results:
            _redirect(value, lifted[value])
        op.erase()


def _belongs_in_kernel(op: Operation, lifted: dict[Value, Value]) -> bool:
    name = op.operation.name
    if not len(op.results) or any(map(queries.is_tensor, op.results)) or queries.is_host_control(op):
        return False
    if not name.startswith(("arith.", "math.", "affine.", "scf.", "tensor.extract")) or name == "arith.constant":
        return False
    is_plain = name in _ON_HOST and all(str(x.type) in _HOST_TYPES for x in (*op.operands, *op.results))
    return not is_plain or any(x in lifted for x in op.operands)


def _is_in_kernel(op: Operation) -> bool:
    parent = op.operation.parent
    return not (parent.name.endswith(".func") or queries.is_host_control(parent))


def _redirect(value: Value, tensor: Value) -> None:
    for user, operand in queries.users(value):
        if user.operation.name == "linalg.generic":
            user.operands[operand] = tensor
        elif user.operation.name != "tensor.dim" and _is_in_kernel(user):
            _read_at([(user, operand)], tensor)
    if not queries.is_unused(value):
        with ir.InsertionPoint(value.owner):
            is_index, word = value.type == mlir.index_type(), mlir.integer(64)
            cast = "arith.index_cast" if is_index else "arith.extsi"
            stored = build.tabulate([], word, lambda _: build.extract(tensor, []).cast(cast, word))
            back = build.extract(stored, []).cast("arith.index_cast" if is_index else "arith.trunci", value.type)
            value.replace_all_uses_with(back.value)
