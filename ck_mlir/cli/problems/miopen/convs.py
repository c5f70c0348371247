"""Convolutions with a bias, a batch norm or an activation. The values are those of ckProfiler's convolutions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.convs import BIAS, Extra, Shapes
from ck_mlir.cli.problems.miopen.norms import FUSED_EPS, STATISTICS
from ck_mlir.cli.problems.problem import NamedTensor, Problem, dense, fused_problem
from ck_mlir.dtypes import f32
from ck_mlir.signature import TensorType
from ck_mlir.targets import Target


def fused(values: Values, target: Target) -> Problem:
    """`activation(batch_norm(x * w + bias))`, or some of that."""
    shapes, types = Shapes(values), values["dtype"]
    x, w, y = map(shapes.tensor, ("input", "weight", "output"), types.on(target))
    extras = [shapes.extra(BIAS, "output", y.type.dtype)] if values["bias"] else []
    if values["norm"]:
        one_image, is_spatial = Shapes(values | {"N": 1}), values["norm"] == "spatial"
        extras += [one_image.extra(Extra(name, is_spatial), "output", f32) for name in STATISTICS]

    def epilogue(c: Any, *rest: Any) -> Any:
        c = c + rest[0] if values["bias"] else c
        if values["norm"]:
            scale, shift, mean, variance = rest[-len(STATISTICS) :]
            c = (c - mean) * ck.rsqrt(variance + FUSED_EPS) * scale + shift
        return values["activation"](c)

    operands = (*types.operands(x, w, target), *(extra.type for extra in extras))
    op = ck.Conv.like(*operands, **shapes.windows, epilogue=epilogue, out=y.type)
    problem = shapes.problem(op, x, w, *extras, y)
    return replace(problem, drawn={"variance": inits.Fill(0.5, 2.0).draw})


def bias_gradient(values: Values, target: Target) -> Problem:
    """The sum of the result's gradient over all but its channels."""
    dy = Shapes(values).tensor(values["result"], values["dtype"].on(target)[2])
    dy = NamedTensor(dy.name, TensorType(dy.type.dtype, tuple(dy.lengths), tuple(dy.strides)))  # G, N, C and the image
    groups, _, channels, *image = dy.lengths
    axes = (1, *range(3, 3 + len(image)))
    return fused_problem(lambda dy: (dy.sum(axes),), [dy], [dense("bias", dy.type.dtype, (groups, channels))])
