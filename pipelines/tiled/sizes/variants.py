"""What must divide the run-time sizes in each variant of a kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ck_mlir.pipelines.tiled.kernels.plan import Plan
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.signature import MAX_EXTENT, Signature, SizePromise
from ck_mlir.symbolic import Index, variable


def for_wide_accesses(signature: Signature) -> dict[str, int]:
    """For every access to be as wide as the fixed sizes allow."""
    multiples: dict[str, int] = {}
    for tensor in (p.tensor for p in signature.tensors):
        contiguous = [size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride == 1]
        widest = WIDEST // tensor.dtype.size
        unit = max((math.gcd(widest, x) if isinstance(x, int) else widest for x in contiguous), default=1)
        for symbol in (x for x in (*contiguous, *tensor.strides, tensor.offset) if unit > 1 and isinstance(x, str)):
            multiples[symbol] = math.lcm(multiples.get(symbol, 1), unit)
    lengths = {size for p in signature.tensors for size in p.tensor.shape}
    settled = {x.name for x in signature.promises if x.multiple or (x.factors and x.name not in lengths)}
    settled |= {x.name for x in signature.promises if len(x.factors) == 1 and not _can_both_divide(x, multiples)}
    return {name: unit for name, unit in multiples.items() if name not in settled}


def _can_both_divide(promise: SizePromise, multiples: Mapping[str, int]) -> bool:
    """An image's width and that of an unpadded convolution's result are never both multiples of 8."""
    (source,), unit = promise.factors, multiples.get(promise.name, 1)
    sizes = (multiples.get(source, 1) * count for count in range(unit * promise.over))
    return any(promise.derived({source: size}) % unit == 0 for size in sizes)


def for_whole_tiles(signature: Signature, plan: Plan) -> dict[str, int]:
    """`plan` is that of the variant with wide accesses."""
    multiples = for_wide_accesses(signature)
    names = {x: name for name, x in known_sizes(signature, multiples).items() if name in signature.free_sizes}
    for extent, size in plan.tile_sizes:
        if (name := names.get(extent)) and not signature.promise(name).multiple:
            multiples[name] = math.lcm(multiples.get(name, 1), size)
    return multiples


def known_sizes(signature: Signature, multiples: Mapping[str, int]) -> dict[str, Index]:
    """Each symbol in a form that shows what is known of it. A stride that follows from the sizes is their product."""
    known, lengths = {}, {size for p in signature.tensors for size in p.tensor.shape}
    for name in signature.symbols:
        promise = signature.promise(name)
        unit = math.lcm(multiples.get(name, 1), promise.multiple or 1)
        known[name] = variable(name, promise.most or MAX_EXTENT, low=promise.least or 0) // unit * unit
    for promise in signature.promises:
        if promise.factors and promise.name not in lengths:
            known[promise.name] = promise.derived(known)
    return known


def are_aligned(signature: Signature, sizes: Mapping[str, int]) -> bool:
    """Whether a call with these values of all symbols can take the variant with wide accesses."""
    has_elements = all(0 not in p.tensor.shape_at(sizes) for p in signature.tensors)
    return has_elements and all(sizes[name] % unit == 0 for name, unit in for_wide_accesses(signature).items())
