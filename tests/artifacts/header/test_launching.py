"""What a header launches and refuses, beside what Python does. tests/real_hip runs the kernels."""

import collections
import struct
from dataclasses import replace

import numpy as np
import pytest

import ck_mlir as ck
from c_header import (
    BAD_POINTER,
    BAD_SIZE,
    BAD_WORKSPACE,
    NO_ROOM,
    OVERLAP,
    TOO_LARGE,
    WORKSPACE,
    Header,
    needs_nvcc,
    uncompiled,
)
from ck_mlir.dtypes import f16
from ck_mlir.launch import loaded
from ck_mlir.pipelines.program import Kind
from ck_mlir.symbolic import index
from gpu_tensors import EmulatedGpu, EmulatedTensor
from support import ROOT, f32, f64, shaped

A, B, D, OUT = (n << 40 for n in (1, 2, 3, 4))


def with_residual(c, d, alpha):
    return alpha * c + d


@pytest.fixture(scope="module")
def kernel():
    op = ck.Gemm.like(shaped(8, 8), shaped(8, 8), shaped(8, 8), 0.5, epilogue=with_residual, dynamic="mnk")
    return uncompiled(op, schedule="block=32x32x32,split_k=2")


@pytest.fixture(scope="module")
def gemm(kernel, tmp_path_factory):
    return Header(kernel, tmp_path_factory.mktemp("gemm"))


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    op = ck.GroupedGemm.like([shaped(8, 8)], [shaped(8, 8)], 0.5, epilogue=lambda c, alpha: alpha * c)
    return Header(uncompiled(op, schedule="block=32x32x32"), tmp_path_factory.mktemp("grouped"))


def call(m=64, n=64, k=64, **changes):
    strides = {"a_stride0": k, "b_stride0": n, "d0_stride0": n, "out_stride0": n}
    return {"a": A, "b": B, "d0": D, "d1": 0.5, "out": OUT, "m": m, "n": n, "k": k, **strides, **changes}


def group(m, n, k, **changes):
    strides = {"a_stride0": k, "b_stride0": n, "out_stride0": n}
    return {"a": A, "b": B, "d0": 0.5, "out": OUT, "m": m, "n": n, "k": k, **strides, **changes}


class Unbacked(EmulatedGpu):
    """For tensors at addresses that hold nothing."""

    def scratch(self, example, size):
        self.workspace_bytes = size
        return EmulatedTensor(WORKSPACE, (size,), (1,), f16, self.device, False, None)


def pythons_launches(kernel, library, given, monkeypatch):
    def tensor(name, rows, columns):
        shape, strides = (given[rows], given[columns]), (given[f"{name}_stride0"], 1)
        return EmulatedTensor(given[name], shape, strides, f16, library.device, False, None)

    class Noted:
        def __init__(self, device, code, shapes, count):
            self._shapes = shapes

        def queue(self, stream, words, wait):
            launches.extend((x.symbol, x.grid, x.grid_y, x.threads, x.dynamic_lds_bytes, words) for x in self._shapes)

    launches = []
    monkeypatch.setattr(loaded, "Launches", Noted)
    kernel._run._prepared.clear()
    inputs = tensor("a", "m", "k"), tensor("b", "k", "n"), tensor("d0", "m", "n"), given["d1"]
    kernel._run.enqueue(inputs, tensor("out", "m", "n"), "auto")
    return launches


def test_random_calls_do_as_python_does(kernel, gemm, monkeypatch):
    draw, library, outcomes = np.random.default_rng(0), Unbacked().installed(monkeypatch), collections.Counter()
    for _ in range(400):
        sizes = [[32, 64, 4096], [8, 24, 32, 1000], [2, 7, 33, 2**15, 2**20, 2**31 - 1]][roughness := draw.integers(3)]
        given = call(*map(int, draw.choice(sizes, 3)))
        for name in "a", "b", "d0", "out":
            given[name] += int(draw.choice([0, 0, 0, 16, 6, 2, 1][: 4 + 3 * (roughness == 2)]))
            given[f"{name}_stride0"] += int(draw.choice([0, 0, 0, 8, 64, -1, 3][: 5 + roughness]))
        error = gemm.launch(given)
        try:
            expected = pythons_launches(kernel, library, given, monkeypatch)
        except ck.OperandError:
            assert error < 0, given
            outcomes[error] += 1
        else:
            assert (error, gemm.launches) == (0, expected), given
            assert gemm.workspace_bytes(given) == (0, library.workspace_bytes)
            outcomes[expected[0][0]] += 1
    assert outcomes.keys() >= {"gemm_whole", "gemm_aligned", "gemm", TOO_LARGE, BAD_POINTER, OVERLAP}


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (call(m=-1), BAD_SIZE),
        (call(m=2**31), BAD_SIZE),
        (call(m=2**32 + 64), BAD_SIZE),
        (call(a_stride0=-64), BAD_SIZE),
        (call(m=2**24), 0),  # 2 GiB exactly
        (call(m=2**24, out=OUT + 2), TOO_LARGE),
        (call(*[2**31 - 1] * 3), TOO_LARGE),
        (call(a=None), BAD_POINTER),
        (call(out=OUT + 1), BAD_POINTER),
        (call(a_stride0=0, d0_stride0=1), 0),
        (call(out_stride0=0), OVERLAP),
        (call(out_stride0=63), OVERLAP),
        (call(m=1, out_stride0=0), 0),
        (call(out=A), OVERLAP),
        (call(out=B + 64 * 64 * 2 - 2), OVERLAP),
        (call(out=B + 64 * 64 * 2), 0),
        (call(out=D), 0),
        (call(out=D + 128), OVERLAP),
        (call(out=D, out_stride0=72), OVERLAP),
        (call(out=A + 128, a_stride0=128, out_stride0=128), 0),  # two halves of the same rows
        (call(out=A - 128, a_stride0=128, out_stride0=128), 0),
        (call(out=A + 126, a_stride0=128, out_stride0=128), OVERLAP),
        (call(out=A + 130, a_stride0=128, out_stride0=128), OVERLAP),
        (call(out=A + 128, a_stride0=128, out_stride0=136), OVERLAP),
        (call(b=WORKSPACE + 1024), OVERLAP),
    ],
)
def test_limits_pointers_and_overlaps(gemm, given, error):
    assert gemm.launch(given) == error and bool(gemm.launches) == (error == 0)


def test_the_workspace_is_checked(gemm):
    error, size = gemm.workspace_bytes(call(a=None, b=None, d0=None, out=None))
    assert (error, size) == (0, 2 * 64 * 64 * 4) and gemm.launch(call(), size=size) == 0
    for wrong in {"size": size - 1}, {"workspace": None}, {"workspace": WORKSPACE + 8}:
        assert gemm.launch(call(), **wrong) == BAD_WORKSPACE


def test_empty_tensors(gemm):
    assert (gemm.launch(call(m=0, a=None, d0=None, out=None), workspace=None, size=0), gemm.launches) == (0, [])
    assert gemm.launch(call(k=0, a=None, b=None)) == 0
    assert gemm.launches[0].symbol == "gemm" and gemm.launches[0].parameters[:4] == [OUT, OUT, D, OUT]


def test_each_device_loads_once_and_the_drivers_errors_come_back(gemm):
    device, loads, load_error, launch_error = map(gemm.setting, ("device", "loads", "load_error", "launch_error"))
    device.value, loads.value, load_error.value = 5, 0, 209
    assert gemm.launch(call()) == 209 and not gemm.launches
    load_error.value = 0
    assert (gemm.launch(call()), gemm.launch(call(m=3)), loads.value) == (0, 0, 2)
    device.value, launch_error.value = 6, 719
    assert (gemm.launch(call()), len(gemm.launches), loads.value) == (719, 1, 3)
    device.value, launch_error.value = 64, 0
    assert gemm.launch(call()) == NO_ROOM
    device.value = 0


def test_groups_go_into_a_table(grouped):
    groups = group(33, 7, 5), group(0, 8, 8, out=None), group(3, 81, 70, a=A + 18, out=2 * OUT, d0=2.0)
    assert grouped.launch(*groups) == 0
    ((symbol, x, y, _, _, parameters),), (address, table) = grouped.launches, grouped.table
    assert (symbol, x, y, parameters, address) == ("grouped_gemm", 5, 1, [WORKSPACE, 2, 5], WORKSPACE)
    assert grouped.workspace_bytes(*groups) == (0, 8 * len(table))
    names = [column.name for column in grouped.program.entries[-1].columns]
    first, second = (dict(zip(names, row, strict=True)) for row in np.reshape(table, (2, -1)).tolist())
    offsets = {"a_offset": 0, "b_offset": 0, "out_offset": 0}
    assert first == {**groups[0], **offsets, "_first_tile": 0, "d0": 0x3F000000}
    assert second == {**groups[2], **offsets, "_first_tile": 2, "d0": 0x40000000, "a": A + 16, "a_offset": 1}


def test_groups_are_checked_together(grouped):
    whole = group(32, 32, 32)
    assert (grouped.launch(), grouped.launches) == (0, [])
    assert grouped.launch(whole, group(64, 32, 32, out=2 * OUT)) == 0 and grouped.launches[0].symbol.endswith("whole")
    assert grouped.launch(whole, group(63, 32, 32, out=2 * OUT)) == 0 and grouped.launches[0].symbol.endswith("aligned")
    assert grouped.launch(whole, whole) == OVERLAP
    assert grouped.launch(whole, group(32, 32, 32, a=OUT, out=2 * OUT)) == OVERLAP
    assert grouped.launch(whole, group(32, -1, 32)) == BAD_SIZE
    tall = [group(2**30, 1, 1, out=OUT + (n << 32)) for n in range(64)]  # 2^25 tiles each
    assert grouped.launch(*tall) == TOO_LARGE
    assert grouped.launch(*tall[:63]) == 0
    ((_, x, y, threads, _, _),) = grouped.launches
    assert x * threads < 2**32 and x * (y - 1) < 63 * 2**25 <= x * y


def test_fixed_tensors_keep_their_alignment_and_scalars_their_bits(tmp_path):
    x = shaped(8, 8, dtype=f64)
    header = Header(uncompiled(ck.Gemm.like(x, x, x, 0.5, epilogue=with_residual)), tmp_path)
    given = {"a": A, "b": B, "d0": D, "d1": -0.1, "out": OUT}
    assert header.launch(given, workspace=None, size=0) == 0
    assert header.launches[0].parameters == [A, B, D, OUT, *struct.unpack("<2I", struct.pack("<d", -0.1))]
    assert header.launch(given | {"b": B + 8}) == BAD_POINTER


def test_workspaces_lie_apart(tmp_path):
    header = Header(uncompiled(ck.GemmReduce.like(shaped(70, 128), shaped(128, 40)), schedule="split_k=2"), tmp_path)
    given, (entry,) = {name: n << 40 for n, name in enumerate(header.members, 1)}, header.program.entries
    assert header.launch(given) == 0 and len(header.launches) == len(entry.dispatches)
    starts = [
        x for x, y in zip(header.launches[0].parameters, entry.arguments, strict=True) if y.kind is Kind.WORKSPACE
    ]
    room = np.diff([*starts, WORKSPACE + header.workspace_bytes(given)[1]])
    assert len(starts) > 1 and all(x % 256 == 0 for x in starts) and all(room >= list(map(int, entry.workspaces)))


def test_a_kernel_of_the_first_format_is_not_launched_past_hips_limit(tmp_path):
    """Its grids are not folded."""
    kernel = ck.load(ROOT / "tests" / "formats" / "kernel-1")
    given = {"a": A, "b": B, "d0": 0.5, "out": OUT}
    assert Header(kernel, tmp_path / "short").launch(given) == 0
    (entry,) = kernel._program.entries
    entry = replace(entry, dispatches=tuple(replace(x, grid=index(2**32 // x.threads)) for x in entry.dispatches))
    long = ck.Kernel(None, kernel.mlir, replace(kernel._program, entries=(entry,)), kernel._binary)
    assert Header(long, tmp_path / "long").launch(given) == TOO_LARGE


@needs_nvcc
def test_hopper_asks_for_its_shared_memory(tmp_path):
    x = shaped(1024, 1024)
    header = Header(uncompiled(ck.Gemm.like(x, x, out_dtype=f32), "sm_90a", "split_k=1,copy=tma"), tmp_path)
    ((dispatch,),) = (entry.dispatches for entry in header.program.entries)
    assert header.launch({"a": A, "b": B, "out": OUT}) == 0
    assert header.launches[0].lds_bytes == dispatch.lds_bytes > 48 * 1024
    assert header.launches[0].parameters[-1] == OUT  # its tensor maps need no workspace
