"""For the tests of linalg as other tools write it."""

import ck_mlir as ck
from support import target_of


def product(a, b, c, op="linalg.matmul"):
    """A function of one named op, given its operands' types without `tensor<>`."""
    a, b, c = (f"tensor<{x}>" for x in (a, b, c))
    return f"""
    func.func @f(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
      %r = {op} ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}
      return %r : {c}
    }}"""


def on_matrix_cores(text, device, **options):
    kernel = ck.compile(text, target_of(device), "pipeline=tiled", **options)
    assert any(x.mma for entry in kernel._program.entries for x in entry.dispatches)
    return kernel
