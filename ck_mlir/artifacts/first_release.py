"""Whether ops are still stated as the first release stated them.

That release named a tuning result by a digest of the op's linalg alone. A change to a builder, or to how IREE prints,
changes that digest. Each kind of op has a sample here, with the digest that it had then.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ck_mlir import dialects, epilogue
from ck_mlir.artifacts.op_keys import digest
from ck_mlir.ops.attention import Attention
from ck_mlir.ops.base import Op
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.gemm import Contraction, Gemm, GemmReduce, GroupedGemm
from ck_mlir.ops.permute import Permute

_X = np.empty((4, 4, 4, 4), np.float16)
_WINDOWS: dict[str, Any] = {"layout": "NHWC", "stride": 2, "padding": 3}


def _activations(c: Any, *others: Any) -> Any:
    smooth = epilogue.gelu(c) + epilogue.fast_gelu(c) + epilogue.silu(c) + epilogue.sigmoid(c) + np.tanh(c)
    return epilogue.where(c > 0, smooth, epilogue.relu(sum(others, c)))


_SAMPLES: dict[type, tuple[Callable[[], Op], str]] = {
    Gemm: (lambda: Gemm.like(_X, _X, _X, 0.5, epilogue=_activations, dynamic="m"), "4737cd8c4c1ef0a5ccc2b09292c01637"),
    Contraction: (
        lambda: Contraction.like("abcd,abed->aebc", _X, _X, epilogue=_activations),
        "9d79fb6020ea275bef0d022117a15dcd",
    ),
    GroupedGemm: (
        lambda: GroupedGemm.like([_X[0, 0]], [_X[0, 0]], epilogue=_activations),
        "d80ebaec9caffc024d4d05bb39b01da4",
    ),
    GemmReduce: (lambda: GemmReduce.like(_X, _X, epilogue=_activations), "79bdf6587de0e162f714d9532d921a49"),
    Conv: (
        lambda: Conv.like(_X, _X, _X[0, 0, 0], epilogue=_activations, **_WINDOWS),
        "6c70ed8953c32eeefc38bc7fb5cac03d",
    ),
    ConvBackwardData: (
        lambda: ConvBackwardData.like(_X, _X, input_shape=_X.shape, **_WINDOWS),
        "2c2b0941a50962195608ac77c28cd5d4",
    ),
    ConvBackwardWeight: (
        lambda: ConvBackwardWeight.like(_X, _X, weight_shape=_X.shape, **_WINDOWS),
        "dcca8f361a7126b1cbc33297665572de",
    ),
    Attention: (lambda: Attention.like(_X, _X, _X, _X, 0.5, causal=True), "7ca070b087572306560d11486d8f0418"),
    Permute: (lambda: Permute.like(_X, (0, 2, 3, 1), _activations), "d3135cbe59f4574cee32a074cd29f7c3"),
}


def as_stated_then(op: Op | None) -> list[str]:
    """Its linalg in the first release, if that is known to differ. Attention let a hidden NaN reach its result."""
    return [dialects.build(replace(op, _hides_nan=False))] if isinstance(op, Attention) else []


@functools.cache
def is_restated(kind: type) -> bool:
    """Whether ops of this kind may have had another linalg text then. False for a kind that came later."""
    if kind not in _SAMPLES:
        return False
    sample, then = _SAMPLES[kind]
    return then not in map(digest, (dialects.build(sample()), *as_stated_then(sample())))
