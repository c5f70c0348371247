"""Every public call refuses an argument of the wrong kind. None takes it for true or false, or for a default."""

import contextlib
import functools
import inspect

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import pipelines
from ck_mlir.api import specialization

X = np.ones((2, 2), np.float16)
IMAGE, ROW = np.ones((2, 2, 2, 2), np.float16), np.ones(2, np.float32)

# A valid value for each parameter that needs one, by its name, and where a call needs another.
VALID = {
    **dict.fromkeys(("a", "b", "q", "k", "v", "x", "y", "dy"), X),
    **dict.fromkeys(("weight", "mean", "rstd"), ROW),
    "input_shape": IMAGE.shape,
    "weight_shape": (2, 1, 1, 2),
    "w": IMAGE[:, :1, :1],
    **dict.fromkeys(("do", "o"), X),
    **dict.fromkeys(("k_cache", "v_cache"), IMAGE),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "kv_lengths"), np.array([0, 2], np.int32)),
    "block_table": np.zeros((2, 1), np.int32),
    "lse": ROW,
    **dict.fromkeys(("w_gate", "w_up", "data", "scales", "topk_weights"), X),
    "w1": IMAGE[0],
    "w2": IMAGE[0, ..., :1],
    "topk_ids": np.zeros((2, 2), np.int32),
    "words": np.ones((2, 1), np.uint8),
    "format": "int4",
    "layout": "NHWC",
    "subscripts": "mk,kn->mn",
    "axes": (1, 0),
    "kind": "max",
    "window": 1,
    "groups": 2,
    "training": True,
    "function": np.exp,
    "op": ck.Gemm.like(X, X),
    "text": "default",
}
ON_IMAGES = {"x": IMAGE, "dy": IMAGE}
ON_TOKENS = {**dict.fromkeys(("do", "q", "k", "v", "o"), IMAGE[0]), "lse": X.astype(np.float32)}
SPECIAL = {
    **dict.fromkeys(("conv", "convbackwarddata", "convbackwardweight", "pool", "im2col"), ON_IMAGES),
    "col2im": {"columns": IMAGE},
    "poolbackward": {"dy": IMAGE, "kind": "avg"},
    "groupedgemm": {"a": [X], "b": [X]},
    "raggedgemm": {"b": IMAGE[0], "offsets": np.array([0, 2], np.int32)},
    "quantize": {"dtype": np.int8},
    "groupnormbackward": {"mean": X, "rstd": X},
    "batchnorm": {"running_mean": ROW, "running_var": ROW},
    "reducebackward": {"dy": ROW, "axes": 1},
    **dict.fromkeys(("varlenattention", "varlenattentionbackward"), ON_TOKENS),
    "pagedattention": {"q": IMAGE},
    "compile": {"target": "gfx942"},
    "tune": {"target": "gfx942", "device": "emulator:gfx942", "candidates": ["block=32x32x32"], "progress": False},
}

WRONG_FOR_ALL = (object(), "no", "", b"", {1: 2}, 1j)
WRONG_FOR_FLAGS = (None, 2, -1, 0.0, 0.5, [], [1], np.ones(2, bool))
WRONG_BUT_FOR_NUMBERS = (False, 0)
NUMBERS = {"scale", "eps", "momentum", "correction", "padding", "axes", "seed", "select", "shuffle_seed"}
NUMBERS |= {"max_instructions", "dynamic", "softcap", "k_scale", "v_scale", "axis", "scales", "zero"}
VALID_AFTER_ALL = {
    ("candidates", ""),
    ("dynamic", ""),
    ("schedule", ""),
    ("text", ""),
    ("folder", ""),
    ("folder", "no"),
    ("op", "no"),
    ("op", ""),
}


class Accepted(Exception):
    """The call got as far as compiling."""


@pytest.fixture
def no_compiling(monkeypatch):
    def stop(*_):
        raise Accepted

    specialization.forget()
    monkeypatch.setattr(pipelines, "lower", stop)


def is_for_elements(function):
    """Such as ck.relu, which is numpy's own on anything that is not traced."""
    return function.__module__.endswith(("epilogue", "tracing"))


def as_operand(wrap, **given):
    return ck.Gemm.like(wrap(**given), X)


def public_calls():
    """By name: the function, and the one that declares its parameters."""
    for name in ck.__all__:
        value = getattr(ck, name)
        if hasattr(value, "like"):
            yield name, (value.like, getattr(value, "_formula", value.like))
        elif value in (ck.scaled, ck.packed):  # their tensors are checked where they are used
            yield name, (functools.partial(as_operand, value), value)
        elif value in (ck.Schedule, ck.StreamK, ck.RowReduction) or (
            inspect.isfunction(value) and not is_for_elements(value)
        ):
            yield name, (value, value)
    yield "Schedule.parse", (ck.Schedule.parse, ck.Schedule.parse)


# These are tried below, or take no argument.
CALLS = {
    name: x for name, x in public_calls() if name not in ("verify", "load", "emulator_options", "record", "clear_cache")
}


def mistakes(call, valid, flags, names):
    """Each wrong argument that is not refused with one of our errors, and what happened instead."""
    for name in names:
        wrong = WRONG_FOR_FLAGS if name in flags else () if name in NUMBERS else WRONG_BUT_FOR_NUMBERS
        for value in (*WRONG_FOR_ALL, *wrong):
            if isinstance(value, str) and (name, value) in VALID_AFTER_ALL:
                continue
            try:
                call(**valid | {name: value})
            except ck.Error:
                continue
            except Exception as error:
                yield f"{name}={value!r}: {error!r}"
            else:
                yield f"{name}={value!r} is accepted"


@pytest.mark.parametrize("name", CALLS)
def test_each_parameter_of_each_call(name, no_compiling):
    (call, declared), special = CALLS[name], SPECIAL.get(name.lower().replace("_", ""), {})
    named = {**inspect.signature(declared).parameters, **inspect.signature(call).parameters}
    named = {key: p for key, p in named.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    valid = {key: VALID[key] for key, p in named.items() if p.default is p.empty and key not in special}
    valid |= {key: value for key, value in special.items() if key in named}
    flags = [key for key, p in named.items() if "bool" in str(p.annotation)]
    with contextlib.suppress(Accepted):
        call(**valid)
    assert list(mistakes(call, valid, flags, named)) == []


@pytest.mark.parametrize("truth", [True, False])
@pytest.mark.parametrize("kind", [int, np.bool_, np.int64])
def test_other_ways_to_write_true_and_false(kind, truth):
    for like in (
        lambda flag: ck.Gemm.like(X, X, out=X, accumulate=flag),
        lambda flag: ck.Attention.like(X, X, X, causal=flag),
        lambda flag: ck.RmsNorm.like(X, return_stats=flag),
    ):
        assert like(kind(truth)) == like(truth) != like(not truth)


def test_a_call_that_has_run_before_is_checked_again(device):
    ck.gemm(X, X, out=X.copy(), accumulate=True, device=device)
    for value in ("True", 1.0, [True]):
        with pytest.raises(ck.OperandError, match=r"accumulate is .*; it must be True or False"):
            ck.gemm(X, X, out=X.copy(), accumulate=value, device=device)


def test_what_takes_a_kernel(device, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = ck.compile(ck.Gemm.like(X, X, out=X, accumulate=True), target)
    for call, valid, names in (
        (lambda **x: kernel(X, X, **x), {"out": X.copy(), "device": device}, ["out", "device"]),
        (ck.verify, {"kernel": kernel, "device": device}, ["kernel", "device", "seed", "sizes", "reference"]),
        *((call, {}, ["folder"]) for call in (kernel.save, kernel.dump, ck.load)),
    ):
        assert list(mistakes(call, valid, (), names)) == []


def test_the_emulators_options():
    def enter(**options):
        with ck.emulator_options(**options):
            pass

    names = ["checks", "shuffle_seed", "workgroups", "max_instructions", "misspelt"]
    assert list(mistakes(enter, {}, ["checks"], names)) == []
