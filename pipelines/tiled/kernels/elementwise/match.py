"""Reading a function with no reduction: its result is one expression of the loops over its elements."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from ck_mlir.mlir import Operation
from ck_mlir.pipelines.tiled.graph.elements import Elements, body, yielded
from ck_mlir.pipelines.tiled.graph.nodes import Load, loads, rewrite
from ck_mlir.pipelines.tiled.graph.problem import Store, Unsupported
from ck_mlir.pipelines.tiled.kernels.contraction.nest import nominal_stride
from ck_mlir.signature import MAX_EXTENT, Parameter, Role, Signature
from ck_mlir.symbolic import ALWAYS, Index, index, variable

LONGEST = MAX_EXTENT - 2**16  # leaves room for a tile's overhang


@dataclass(frozen=True)
class Elementwise:
    extents: dict[str, int]  # of each loop that runs more than once, from the output's fastest
    store: Store

    def fastest_first(self, offset: Index) -> list[str]:
        """The loops in the order in which they walk through a tensor's memory. Those that repeat it come last."""
        return sorted(self.extents, key=lambda loop: abs(nominal_stride(offset, loop)) or float("inf"))

    def at(self, values: dict[str, Index]) -> Store:
        offset, value = self.store.offset.substitute(values).recombined(), self.store.value
        return replace(self.store, offset=offset, value=rewrite([value], values, {})[value])


def only_output(signature: Signature) -> Parameter:
    if not all(p.tensor.is_static for p in signature.tensors) or signature.grouped:
        raise Unsupported("only a contraction may have run-time sizes or groups")
    if [p.role for p in signature.outputs] != [Role.OUTPUT]:
        raise Unsupported("only a contraction may have several results, or accumulate")
    return signature.outputs[0]


def check_reads(output: Parameter, sources: list[Load]) -> None:
    if any(load.tensor == output.name for load in sources):
        raise Unsupported("an output is read, other than to add to it")


def read(function: Operation, signature: Signature) -> Elementwise:
    output = only_output(signature)
    elements = Elements(dict(zip(body(function).arguments, signature, strict=False)), {})
    shape = output.tensor.shape_at({})
    at = [variable(f"_loop{axis}", size - 1) if size > 1 else index(0) for axis, size in enumerate(shape)]
    store = Store(output.name, elements.offset(output, at), ALWAYS, elements.element(yielded(function)[0], at))
    check_reads(output, loads(store.value))
    found = Elementwise({f"_loop{axis}": size for axis, size in enumerate(shape) if size != 1}, store)
    return _merged(Elementwise({loop: found.extents[loop] for loop in found.fastest_first(store.offset)}, store))


def _merged(found: Elementwise) -> Elementwise:
    """Join the loops that follow each other in every tensor, as D, H and W do from NCDHW to NDHWC."""
    loops, offsets = list(found.extents), [found.store.offset, *(x.offset for x in loads(found.store.value))]
    for inner, outer in itertools.pairwise(loops):
        size, both = found.extents[inner], found.extents[inner] * found.extents[outer]
        if 0 < both <= LONGEST and all(nominal_stride(x, outer) == nominal_stride(x, inner) * size for x in offsets):
            joined = variable(f"{outer}{inner}", both - 1)
            extents = {joined.text if x == inner else x: both if x == inner else found.extents[x] for x in loops}
            del extents[outer]
            return _merged(Elementwise(extents, found.at({inner: joined % size, outer: joined // size})))
    return found
