"""A kernel with run-time sizes holds a few schedules, and every way of launching picks the same one."""

import json
from dataclasses import replace

import numpy as np
import pytest

import ck_mlir as ck
from c_header import BAD_SIZE, Header, uncompiled
from ck_mlir import dialects, pipelines
from ck_mlir.pipelines.program import Expected
from ck_mlir.targets import as_target
from support import assert_close, random, shaped, target_of, wide

WIDE = ck.Gemm.like(shaped(8, 4096), shaped(6144, 4096).T, dynamic="m")


def packed(m):
    return {"m": m, "a_stride0": 4096, "out_stride0": 6144, "a_offset": 0, "out_offset": 0}


def entry_for(program, sizes):
    return next(entry for entry in program.entries if entry.takes(sizes))


@pytest.fixture(scope="module")
def any_m():
    return uncompiled(WIDE, "sm_90a")


def test_no_size_is_far_from_its_best_schedule(any_m):
    program, linalg = any_m._program, any_m.mlir
    for m in 1, 4, 50, 200, 300, 777, 1500, 3000, 20000:
        taken = entry_for(program, packed(m)).schedule or program.schedule
        own, best = (pipelines.ranked(linalg, program.target, x, {"m": m}, True)[0] for x in (taken, ck.Schedule()))
        assert own.cost[-1] <= 1.3 * best.cost[-1], (m, taken, best)


def test_sizes_narrow_the_classes():
    program = pipelines.lower(dialects.build(WIDE), as_target("gfx942"), ck.Schedule(), Expected((("m", 1, 8),)))
    assert len(program.entries) <= 4
    assert all((entry.schedule or program.schedule).block[0] <= 32 for entry in program.entries)


def test_a_saved_kernel_keeps_its_classes(any_m, tmp_path):
    any_m.save(tmp_path)
    assert ck.load(tmp_path)._program.entries == any_m._program.entries
    first = json.loads((tmp_path / "kernel.json").read_text())["entries"][0]
    assert first["regions"][0][0]["least"] == 0 and ck.Schedule.parse(first["schedule"]) != any_m.schedule
    assert "used when  m <= " in str(any_m)


def test_the_header_picks_as_python_does(tmp_path):
    linalg = dialects.build(WIDE)
    program = pipelines.lower(linalg, as_target("gfx942"), ck.Schedule(), Expected((("m", 1, 256),)))
    header = Header(uncompiled(WIDE, schedule="block=32x32x32")._with_program(program), tmp_path)
    taken = set()
    for m in range(1, 300):
        sizes = {name: size for name, size in packed(m).items() if "offset" not in name}
        assert header.launch({"a": 1 << 40, "b": 2 << 40, "out": 3 << 40, **sizes}) == 0
        taken.add(entry_for(program, packed(m)).dispatches[0].symbol)
        assert header.launches[0].symbol == entry_for(program, packed(m)).dispatches[0].symbol
    assert len(taken) >= 3


def test_each_class_runs_and_is_verified(device):
    b = random(512, 64).T
    kernel = ck.compile(ck.Gemm.like(shaped(8, 64), b, dynamic="m"), target_of(device), sizes={"m": (1, 60000)})
    classes = [entry for entry in kernel._program.entries if entry.regions and entry.multiples]
    assert classes
    a = random(3, 64)
    with ck.record() as launches:
        assert_close(kernel(a, b, device=device), np.matmul(*wide(a, b)), 64)
    assert launches[0].schedule == classes[0].schedule != kernel.schedule
    verified = {launch.name for launch in ck.verify(kernel, device=device).launches}
    assert verified >= {entry.dispatches[0].symbol for entry in kernel._program.entries}


def test_a_grouped_gemm_is_planned_for_its_examples():
    def rows_of_a_tile(m, **options):
        op = ck.GroupedGemm.like([shaped(m, 1024)] * 8, [shaped(2048, 1024).T] * 8)
        return ck.compile(op, "gfx942", **options).schedule.block[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ck_mlir.api.kernel.lower_and_compile", lowered_only)
        assert rows_of_a_tile(5) <= 32 < 128 <= rows_of_a_tile(5, sizes={"m": 4000})
    ck.api.specialization.forget()


def lowered_only(*arguments):
    stand_in = uncompiled(WIDE, "sm_90a", "block=64x64x64")._binary
    return pipelines.lower(*arguments[:4]), replace(stand_in, assembly=None)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"n": 4}, "does not leave to run time. Its run-time sizes are m"),
        ({"m": 0}, "must be an integer from 1"),
        ({"m": (9, 8)}, "the end of sizes"),
        (512, "must be a mapping"),
    ],
)
def test_bad_sizes_are_refused(sizes, message):
    with pytest.raises(ck.OperandError, match=message):
        ck.compile(WIDE, "gfx942", sizes=sizes)


PROMISED = """
func.func @copy(%x: tensor<?x8xf16> {ck.name = "x", ck.shape = ["n", 8], ck.strides = ["pitch", 1]},
                %y: tensor<?x8xf16> {ck.name = "y", ck.shape = ["n", 8], ck.strides = [8, 1], ck.role = "output"})
    -> tensor<?x8xf16> attributes {ck.promises = {n = {most = 40}, pitch = {multiple = 8}}} {
  %0 = linalg.copy ins(%x : tensor<?x8xf16>) outs(%y : tensor<?x8xf16>) -> tensor<?x8xf16>
  return %0 : tensor<?x8xf16>
}"""


def test_a_promise_spares_a_variant_and_is_held_to(device, tmp_path):
    kernel, x = ck.compile(PROMISED, target_of(device)), random(41, 11)[:, :8]
    assert len(kernel._program.entries) == 1
    np.testing.assert_array_equal(kernel(x[:40], device=device), x[:40])  # packed on its way
    with pytest.raises(ck.OperandError, match="n is 41, and for this kernel it must be at most 40"):
        kernel(x, device=device)
    header = Header(uncompiled(PROMISED), tmp_path)
    assert ck.load(tmp_path)._program.signature == kernel._program.signature
    errors = [header.launch({"x": 1 << 40, "y": 2 << 40, "n": n, "pitch": p}) for n, p in ((40, 16), (41, 8), (4, 12))]
    assert errors == [0, BAD_SIZE, BAD_SIZE]
