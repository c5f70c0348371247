"""The keys by which repeated calls skip their checks."""

import gc
import math
import sys
import tracemalloc
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir.launch import fingerprint
from support import assert_is_product, random


def test_repeated_calls_hold_no_memory():
    a = random(4, 4).astype(np.float32)

    def held_after(count):
        for _ in range(count):
            ck.gemm(a, a, epilogue=lambda c: 2 * c, device="cpu")
        gc.collect()
        sys._clear_type_cache()  # which keeps the names of attributes that C code looks up
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        before = held_after(20)
        assert held_after(500) - before < 2000
    finally:
        tracemalloc.stop()


SCALE = 2.0
config = ModuleType("config")
config.scale = 2.0
settings = SimpleNamespace(scale=2.0)
table = [2.0]


class Shadowed:
    scale = property(lambda self: table[0])


class Inherited:
    scale = 2.0


shadowed, inherited = Shadowed(), Inherited()
vars(shadowed)["scale"] = 7.0


def helper(c):
    return SCALE * c


def importing(c):
    import config

    return config.scale * c


@pytest.mark.parametrize(
    ("epilogue", "has_key"),
    [
        (lambda c: SCALE * c, True),
        (lambda c: helper(c), True),
        (lambda c: config.scale * c, True),
        (lambda c: settings.scale * c, True),
        (lambda c: shadowed.scale * c, False),
        (lambda c: inherited.scale * c, False),
        (lambda c: table[0] * c, False),
        (lambda c: (lambda: SCALE)() * c, True),
        (lambda c: sum([SCALE * c for _ in range(1)]).clip(-math.inf, None), True),
        (lambda c: sum(x.scale * c for x in [settings]), False),
        (lambda c: globals()["SCALE"] * c, False),
        (importing, False),
    ],
)
def test_changed_global_is_never_stale(epilogue, has_key, monkeypatch):
    a = random(4, 4).astype(np.float32)
    monkeypatch.setitem(sys.modules, "config", config)
    for scale in 2.0, 3.0, 2.0:
        monkeypatch.setitem(globals(), "SCALE", scale)
        config.scale = settings.scale = Inherited.scale = table[0] = scale
        assert_is_product(ck.gemm(a, a, epilogue=epilogue, device="cpu"), a, a, alpha=scale)
    with nullcontext() if has_key else pytest.raises(fingerprint.Opaque):
        fingerprint.of_option(epilogue)


def test_an_epilogue_without_a_key_is_traced_but_its_op_is_not_described_again(monkeypatch):
    a = random(4, 4).astype(np.float32)
    for table[0] in 2.0, 3.0:
        ck.gemm(a, a, epilogue=lambda c: table[0] * c, device="cpu")
    monkeypatch.setattr("ck_mlir.ops.gemm.describe_product", None)
    for table[0] in 2.0, 3.0:
        assert_is_product(ck.gemm(a, a, epilogue=lambda c: table[0] * c, device="cpu"), a, a, alpha=table[0])


def test_changed_closure_or_default_is_never_stale():
    a, scale = random(4, 4).astype(np.float32), None
    for scale in 2.0, 3.0:
        for epilogue in (lambda c: scale * c), (lambda c, scale=scale: scale * c):  # noqa: B023
            assert_is_product(ck.gemm(a, a, epilogue=epilogue, device="cpu"), a, a, alpha=scale)


def test_keys_tell_apart_what_equality_does_not():
    assert len({fingerprint.of_option(lambda c, x=x: c * x) for x in (0, 0.0, -0.0, False, np.float32(0))}) == 5
    assert fingerprint.of_option(lambda c: ck.fast_gelu(np.tanh(c)) / math.sqrt(2))
    with pytest.raises(fingerprint.Opaque):
        fingerprint.of_option(lambda c: c * np.random.rand())
