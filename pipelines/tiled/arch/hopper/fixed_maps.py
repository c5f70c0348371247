"""Tensor maps that are constants of the kernel. They hold no tensor's address, as `boxes.py` explains.

NVIDIA does not document a map's bits. These are the ones that ptxas writes for `tensormap.replace` on sm_90a, and a
test compares them with the driver's.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Type, Value
from ck_mlir.pipelines.tiled.arch.hopper.boxes import Dimension, TensorMap
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, pointer_type

MAP_BYTES, _ADDRESS_BYTES = 128, 8
_GLOBAL = 1  # LLVM's address space; the one for constants has only 64 KB for all of a kernel's variants
# The bit at which each field begins. Those of the dimensions follow each other.
_RANK, _ELEMENT, _SWIZZLE, _STRIDES, _HIGH_STRIDES, _EXTENTS, _BOXES = 68, 71, 77, 96, 224, 256, 440


def encoded(tensor_map: TensorMap, dimensions: Sequence[Dimension]) -> bytes:
    bits = len(dimensions) - 1 << _RANK | tensor_map.element_code << _ELEMENT | tensor_map.swizzle_code << _SWIZZLE
    for number, (extent, _, box) in enumerate(dimensions):
        bits |= int(extent) - 1 << _EXTENTS + 32 * number | int(box) - 1 << _BOXES + 8 * number
    for number, dimension in enumerate(dimensions[1:]):
        high, low = divmod(int(dimension.stride) // WIDEST, 2**32)
        bits |= low << _STRIDES + 32 * number | high << _HIGH_STRIDES + 4 * number
    return bits.to_bytes(MAP_BYTES, "little")


def address_of_anchor() -> Value:
    """All maps begin here. For a line beyond a matrix's edge TMA reads from its map's start, so that cannot be 0."""
    return _address(_anchor())


def address_of_table(tensor_map: TensorMap) -> Value:
    """Of its maps for each of its `heights`, one after another."""
    maps = [encoded(tensor_map, tensor_map.usual_dimensions(lines))[_ADDRESS_BYTES:] for lines in tensor_map.heights]
    symbol = _symbol(hashlib.sha256(b"".join(maps)).hexdigest()[:16])
    anchor, fields = _anchor(), _bytes(MAP_BYTES - _ADDRESS_BYTES)
    if symbol not in ir.SymbolTable(_module()):
        kind = llvm.ArrayType.get(llvm.StructType.get_literal([pointer_type(_GLOBAL), fields]), len(maps))
        with ir.InsertionPoint(_constant(symbol, kind).initializer.blocks.append()):
            table, start = llvm.mlir_poison(kind), llvm.mlir_addressof(pointer_type(_GLOBAL), anchor)
            for number, bits in enumerate(maps):
                table = llvm.insertvalue(table, start, [number, 0])
                table = llvm.insertvalue(
                    table, mlir.create("llvm.mlir.constant", fields, value=ir.StringAttr.get(bits)), [number, 1]
                )
            llvm.return_(arg=table)
    return _address(symbol)


def _anchor() -> str:
    if (symbol := _symbol("anchor")) not in ir.SymbolTable(_module()):
        _constant(symbol, _bytes(MAP_BYTES), ir.StringAttr.get(bytes(MAP_BYTES)))
    return symbol


def _symbol(name: str) -> str:
    """IREE links all kernels into one module, so each has names of its own."""
    return f"{mlir.symbol_of(mlir.enclosing('func.func'))}_maps_{name}"


def _module() -> Operation:
    return mlir.enclosing("builtin.module")


def _bytes(count: int) -> Type:
    return llvm.ArrayType.get(mlir.integer(8), count)


def _constant(symbol: str, kind: Type, value: ir.Attribute | None = None) -> Operation:
    with ir.InsertionPoint.at_block_begin(_module().regions[0].blocks[0]):
        linkage = mlir.attribute("#llvm.linkage<internal>")
        return llvm.GlobalOp(kind, symbol, linkage, constant=True, value=value, alignment=MAP_BYTES, addr_space=_GLOBAL)


def _address(symbol: str) -> Value:
    return llvm.ptrtoint(mlir.integer(64), llvm.mlir_addressof(pointer_type(_GLOBAL), symbol))
