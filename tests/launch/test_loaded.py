"""The two ways to launch, through IREE's runtime and straight on a stream, and the arguments that both read."""

import dataclasses
import json

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import dialects
from ck_mlir.api.kernel import lower_and_compile
from ck_mlir.pipelines.tiled.kernels import launcher
from ck_mlir.targets import as_target
from support import assert_close, f64, in_two_launches, random, shaped, wide

on_the_emulator = pytest.mark.parametrize("gpu", ["emulator"], indirect=True)


@pytest.fixture(params=["through IREE", "on a stream"])
def call(request, gpu):
    """Runs a kernel on host arrays in one of the two ways."""

    def on_a_stream(kernel, *arguments):
        results = kernel.enqueue(*(gpu.put(x) if isinstance(x, np.ndarray) else x for x in arguments))
        return tuple(map(gpu.get, results)) if isinstance(results, tuple) else gpu.get(results)

    def through_iree(kernel, *arguments):
        return kernel(*arguments, device=getattr(gpu, "device", "auto"))

    return through_iree if request.param == "through IREE" else on_a_stream


def affine(c, alpha, beta):
    return alpha * c + beta


def test_results_workspaces_scalars_and_sizes(gpu, call):
    op = ck.GemmReduce.like(random(8, 128), random(128, 40), 0.5, 0.5, epilogue=affine, dynamic="m")
    kernel = ck.compile(op, gpu.target, in_two_launches("block=64x64x64,split_k=2", gpu.target))
    a, b = random(70, 128), random(128, 40)
    assert len(kernel._program.entries[-1].workspaces) == 3
    c, mean, mean_square = call(kernel, a, b, -0.25, 3.0)
    expected = -0.25 * np.matmul(*wide(a, b)) + 3
    assert_close(c, expected, 128)
    assert_close(mean, expected.mean(1), 128)
    assert_close(mean_square, (expected**2).mean(1), 128, scale=30)


@on_the_emulator
def test_scalars_of_two_words(gpu, call):
    a, b = random(20, 12, dtype=f64), random(12, 9, dtype=f64)
    kernel = ck.compile(ck.Gemm.like(a, b, 0.5, 0.5, epilogue=affine), gpu.target)
    assert_close(call(kernel, a, b, -0.1, 1e-3), -0.1 * (a @ b) + 1e-3, 12)


def test_the_list_of_arguments_decides(gpu, call):
    a, b = random(64, 64), random(64, 64)
    kernel = ck.compile(ck.Gemm.like(a, b, 0.5, 0.5, epilogue=affine), gpu.target, "block=64x64x64")
    (entry,) = kernel._program.entries
    first, second, out, *workspaces, alpha, beta = entry.arguments
    swapped = dataclasses.replace(entry, arguments=(second, first, out, *workspaces, beta, alpha))
    program = dataclasses.replace(kernel._program, entries=(swapped,))
    result = call(ck.Kernel(None, kernel.mlir, program, kernel._binary), a, b, 2.0, 3.0)
    assert_close(result, 3 * np.matmul(*wide(b, a)) + 2, 64, scale=3)


def narrowed(op, schedule, monkeypatch, target="gfx942"):
    """The op's kernel for a HIP that launched at most 4 workgroups along x."""
    monkeypatch.setattr(launcher, "widest_grid", lambda target, threads: 4)
    linalg = dialects.build(op)
    return ck.Kernel(op, linalg, *lower_and_compile(linalg, as_target(target), ck.Schedule.parse(schedule)))


@on_the_emulator
@pytest.mark.parametrize("dynamic", ["", "b"])
def test_a_long_grid_goes_on_along_y(gpu, call, dynamic, monkeypatch):
    a, b = random(5, 32, 64), random(5, 64, 32)
    kernel = narrowed(ck.Gemm.like(a, b, dynamic=dynamic), "block=32x32x32,split_k=2", monkeypatch)
    with ck.record() as launches:
        assert_close(call(kernel, a, b), np.matmul(*wide(a, b)), 64)
    assert [launch.grid for launch in launches] == [(4, 3, 1), (4, 2, 1)]


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_spare_workgroups_add_nothing(target, monkeypatch):
    a, b, total = random(5, 32, 32), random(5, 32, 32), np.ones((5, 32, 32), np.float32)
    kernel = narrowed(ck.Gemm.like(a, b, out=total, accumulate=True), "block=32x32x32", monkeypatch, target)
    assert_close(kernel(a, b, out=total, device=f"emulator:{target}"), np.matmul(*wide(a, b)) + 1, 32)


@pytest.mark.parametrize(
    ("op", "schedule"),
    [
        (ck.GroupedGemm.like([shaped(8, 8)], [shaped(8, 8)]), "block=32x32x32"),
        (ck.Permute.like(shaped(96, 96), (1, 0)), "block=32x32x1"),
        (ck.Attention.like(*[shaped(1, 5, 32, 32)] * 3), "pipeline=tiled"),
    ],
    ids=["grouped", "permute", "attention"],
)
def test_every_family_takes_a_long_grid(op, schedule, monkeypatch, tmp_path):
    narrowed(op, schedule, monkeypatch).save(tmp_path)
    kernel = ck.load(tmp_path)
    launches = ck.verify(ck.Kernel(op, kernel.mlir, kernel._program, kernel._binary), device="emulator:gfx942").launches
    assert max(launch.grid[0] for launch in launches) == 4 and max(launch.grid[1] for launch in launches) > 1


@pytest.mark.parametrize("dynamic", ["", "b"])
def test_the_manifest_stays_within_hips_limit(dynamic, tmp_path):
    batches = 2**26 + 1
    x = np.broadcast_to(shaped(1, 1, 1), (batches, 1, 1))
    ck.compile(ck.Gemm.like(x, x, dynamic=dynamic), "gfx942", "block=64x64x32,waves=2x2").save(tmp_path)
    for entry in json.loads((tmp_path / "kernel.json").read_text())["entries"]:
        (launch,) = entry["launches"]
        x, y, z = (eval(str(count), {"b0": batches}) for count in launch["grid"])
        assert x * launch["block"][0] < 2**32 and y < 2**16 and z == 1
        assert x * (y - 1) < batches <= x * y


@on_the_emulator
@pytest.mark.parametrize(("kind", "value"), [("i64", -(2**40) - 1), ("u64", 2**64 - 2), ("u32", 2**32 - 2)])
def test_an_integer_scalar_has_its_types_range(gpu, call, kind, value):
    held, x = f"i{kind[1:]}", np.ones(4, f"{kind[0]}{int(kind[1:]) // 8}")
    tensor, typed = f"tensor<4x{held}>", f'ck.dtype = "{kind}"'
    linalg = f"""
    func.func @f(%x: {tensor} {{{typed}}}, %y: {held} {{{typed}}}, %out: {tensor} {{{typed}, ck.role = "output"}})
        -> {tensor} {{
      %all = linalg.fill ins(%y : {held}) outs(%out : {tensor}) -> {tensor}
      %sum = arith.addi %x, %all : {tensor}
      return %sum : {tensor}
    }}"""
    kernel = ck.compile(linalg, gpu.target)
    assert call(kernel, x, value).tolist() == [value + 1] * 4
    with pytest.raises(ck.OperandError, match=f"{kind[1:]}-bit integer"):
        call(kernel, x, value << 24)
