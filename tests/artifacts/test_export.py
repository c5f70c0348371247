"""Saved kernels: run by ck.load, by the manifest alone, and by IREE's own tool."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from iree import _runtime_libs

import ck_mlir as ck
from ck_mlir import compiler, emulator
from ck_mlir.artifacts import export
from ck_mlir.code_object import read_code_object
from support import ROOT, random

EMULATOR = "emulator:gfx942"
SAMPLE = ROOT / "tests" / "formats" / "kernel-1"


def scaled(c, alpha):
    return alpha * c


def assert_close(result, expected):
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=2e-3, atol=2e-3)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.fixture(scope="module")
def split_k():
    """Three variants of two launches each, with a workspace, a scalar and run-time sizes."""
    op = ck.Gemm.like(random(64, 256), random(64, 256).T, 0.5, epilogue=scaled, dynamic="m")
    return ck.compile(op, "gfx942", "block=64x64x64,split_k=2")


@pytest.fixture(scope="module")
def grouped():
    return ck.compile(ck.GroupedGemm.like([random(8, 8)], [random(8, 8)]), "gfx942", "block=64x64x64")


@pytest.fixture(scope="module")
def on_cpu():
    a, b = random(5, 8, dtype="f4"), random(8, 3, dtype="f4")
    return ck.compile(ck.Gemm.like(a, b, 0.5, epilogue=scaled), "cpu")


def reloaded(kernel, folder, monkeypatch):
    kernel.save(folder)
    monkeypatch.setattr(compiler, "compile_module", None)
    loaded = ck.load(folder)
    assert (repr(loaded), str(loaded), loaded.mlir) == (repr(kernel), str(kernel), kernel.mlir)
    return loaded


def launch_from_manifest(folder, values, sizes):
    """What a C host does. `values` has the tensors, the table and the scalars by name."""
    manifest, hsaco = json.loads((folder / "kernel.json").read_text()), (folder / "kernel.hsaco").read_bytes()

    def evaluate(expression):
        return eval(str(expression), {"min": min, "max": max}, sizes)

    def argument(slot):
        if slot["kind"] == "scalar":
            return values[slot["name"]].tobytes()[4 * slot["word"] :][:4]
        return sizes[slot["name"]] if slot["kind"] == "size" else values[slot["name"]]

    entry = next(x for x in manifest["entries"] if all(sizes[k] % unit == 0 for k, unit in x["multiples"].items()))
    values = values | {x["name"]: np.full(evaluate(x["bytes"]), 0xFF, np.uint8) for x in entry["workspaces"]}
    for launch in entry["launches"]:
        code = read_code_object(hsaco).kernels[launch["symbol"]]
        assert launch["lds_bytes"] == code.lds_bytes
        stated = [(x["offset"], x["bytes"]) for x in launch["arguments"]]
        assert stated == [(x.offset, x.size) for x in code.arguments if not x.hidden]
        emulator.launch(
            hsaco,
            [argument(slot) for slot in launch["arguments"]],
            kernel=launch["symbol"],
            grid=[evaluate(x) for x in launch["grid"]],
            block=launch["block"],
            dynamic_lds_bytes=launch["dynamic_lds_bytes"],
            buffers=[x for x in values.values() if isinstance(x, np.ndarray)],
        )
    return entry


@pytest.mark.parametrize(("m", "variant"), [(128, "gemm_whole"), (70, "gemm_aligned")])
def test_split_k_launches_from_the_manifest_alone(split_k, tmp_path, m, variant):
    split_k.save(tmp_path)
    a, b, out = random(m, 256), random(64, 256).T, np.full((m, 64), np.nan, np.float16)
    sizes = {"m": m, "a_stride0": 256, "a_offset": 0, "out_stride0": 64, "out_offset": 0}
    entry = launch_from_manifest(tmp_path, {"a": a, "b": b, "d0": np.float32(0.25), "out": out}, sizes)
    assert (entry["function"], len(entry["launches"])) == (variant, 2)
    assert_close(out, 0.25 * product(a, b))


def test_f64_scalar_is_two_words(tmp_path):
    a, b, out = random(20, 12, dtype="f8"), random(12, 9, dtype="f8"), np.empty((20, 9))
    ck.compile(ck.Gemm.like(a, b, 0.1, epilogue=scaled), "gfx942").save(tmp_path)
    launch_from_manifest(tmp_path, {"a": a, "b": b, "d0": np.float64(0.1), "out": out}, {})
    np.testing.assert_allclose(out, 0.1 * (a @ b), rtol=1e-12, atol=1e-14)


def test_groups_launch_from_the_manifest_alone(grouped, tmp_path):
    grouped.save(tmp_path)
    manifest = json.loads((tmp_path / "kernel.json").read_text())
    groups = [(random(m, k), random(k, n), np.empty((m, n), np.float16)) for m, n, k in ((33, 7, 5), (3, 41, 70))]
    table, tiles = [], 0
    for a, b, out in groups:
        (m, k), n = a.shape, b.shape[1]
        sizes = {"m": m, "n": n, "k": k, "a_stride0": k, "b_stride0": n, "out_stride0": n}
        table.append([tiles, *(x.ctypes.data for x in (a, b, out)), *(sizes.get(x, 0) for x in manifest["sizes"])])
        tiles += eval(manifest["entries"][-1]["group_tiles"], {"max": max}, sizes)
    values = {"table": np.array(table, np.int64), **{str(id(x)): x for group in groups for x in group}}
    ragged = dict.fromkeys(manifest["sizes"], 1)
    launch_from_manifest(tmp_path, values, {**ragged, "_groups": len(groups), "_tiles": tiles})
    for a, b, out in groups:
        assert_close(out, product(a, b))


def test_iree_run_module_runs_a_cpu_export(on_cpu, tmp_path):
    on_cpu.save(tmp_path)
    a, b = random(5, 8, dtype="f4"), random(8, 3, dtype="f4")
    a.tofile(tmp_path / "a.bin"), b.tofile(tmp_path / "b.bin")
    inputs = ["&5x8xf32=@a.bin", "&8x3xf32=@b.bin", "&5x3xf32", np.float32(0.25).view(np.int32)]
    tool = Path(_runtime_libs.__file__).with_name("iree-run-module")
    command = [tool, "--module=kernel.vmfb", "--device=local-task", "--function=gemm"]
    command += [*(f"--input={x}" for x in inputs), "--output=", "--output=", "--output=@out.bin"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert_close(np.fromfile(tmp_path / "out.bin", np.float32).reshape(5, 3), 0.25 * product(a, b))


def test_loaded_kernel_keeps_its_run_time_sizes(split_k, tmp_path, monkeypatch):
    loaded = reloaded(split_k, tmp_path, monkeypatch)
    assert loaded._program.entries == split_k._program.entries
    for m in 64, 3:
        a, b = random(m, 256), random(64, 256).T
        assert_close(loaded(a, b, 2.0, device=EMULATOR), 2 * product(a, b))
    with pytest.raises(ck.Error, match="no stages"):
        loaded.dump(tmp_path)


def test_loaded_kernel_takes_groups(grouped, tmp_path, monkeypatch):
    a, b = [random(40, 9), random(2, 64)], [random(9, 17), random(64, 33)]
    for result, *operands in zip(reloaded(grouped, tmp_path, monkeypatch)(a, b, device=EMULATOR), a, b, strict=True):
        assert_close(result, product(*operands))


X, W, DY = random(1, 7, 7, 8), random(8, 3, 3, 8), random(1, 3, 3, 8)
WINDOW = {"layout": "NHWC", "stride": 2}
OPS = {
    "reduce": (ck.GemmReduce.like, (random(20, 16), random(16, 24)), {}),
    "conv": (ck.Conv.like, (X, W), WINDOW),
    "backward data": (ck.ConvBackwardData.like, (DY, W), {**WINDOW, "input_shape": X.shape}),
    "backward weight": (ck.ConvBackwardWeight.like, (X, DY), {**WINDOW, "weight_shape": W.shape}),
}


@pytest.mark.parametrize("name", OPS)
def test_loaded_op_gives_the_same_bits(name, tmp_path, monkeypatch):
    like, arguments, options = OPS[name]
    kernel = ck.compile(like(*arguments, **options), "gfx942")
    loaded = reloaded(kernel, tmp_path, monkeypatch)
    np.testing.assert_equal(loaded(*arguments, device=EMULATOR), kernel(*arguments, device=EMULATOR))


def test_saving_over_another_target_leaves_no_stale_file(split_k, on_cpu, tmp_path, monkeypatch):
    split_k.save(tmp_path)
    loaded = reloaded(on_cpu, tmp_path, monkeypatch)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["kernel.json", "kernel.mlir", "kernel.vmfb"]
    ck.verify(loaded, reference=lambda a, b, alpha: alpha * (a @ b))


def test_kernel_for_a_richer_processor_is_refused(on_cpu, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(export, "_cpu_features", lambda: {"avx1024"})
        on_cpu.save(tmp_path)
    with pytest.raises(ck.DeviceError, match="avx1024"):
        ck.load(tmp_path)


def test_first_version_of_the_format_still_runs():
    a, b = random(32, 128), random(32, 128).T
    assert_close(ck.load(SAMPLE)(a, b, 0.5, device=EMULATOR), 0.5 * product(a, b))


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("kernel.json", lambda x: x[: len(x) // 2], "not JSON"),
        ("kernel.json", lambda x: b"[1, 2]", "not a ck_mlir kernel"),
        ("kernel.json", lambda x: x.replace(b'"version": 1', b'"version": 99'), "version 99.*Upgrade"),
        ("kernel.json", lambda x: x.replace(b"[256, 1, 1]", b"[128, 1, 1]"), "checksum"),
        ("kernel.json", None, "No such file"),
        ("kernel.vmfb", lambda x: x[:-1], "damaged"),
        ("kernel.hsaco", lambda x: x[::-1], "damaged"),
        ("kernel.hsaco", None, "No such file"),
    ],
)
def test_bad_file_is_refused_by_name(name, change, complaint, tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(ck.Error, match=f"{name}.*{complaint}"):
        ck.load(path.parent)


def test_expressions_are_read_and_never_run(tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "copy") / "kernel.json"
    fields = json.loads(path.read_text())
    del fields["sha256"]
    fields["entries"][0]["counters"] = ["print('run')"]
    export._FORMAT.write(path, fields)
    with pytest.raises(ck.Error, match=r"kernel\.json is damaged.*not an integer expression"):
        ck.load(path.parent)


def test_folder_that_cannot_be_made(on_cpu, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ck.Error, match="cannot save"):
        on_cpu.save(tmp_path / "file" / "kernel")


NAMED_BY_KEYWORDS = """
func.func @f(%a: tensor<?x?xf16> {ck.shape = ["True", "lambda"], ck.strides = ["lambda", 1]},
             %b: tensor<?x?xf16> {ck.shape = ["lambda", "min"], ck.strides = ["min_", 1]},
             %out: tensor<?x?xf32> {ck.shape = ["True", "min"], ck.strides = ["min", 1], ck.role = "output"})
    -> tensor<?x?xf32> {
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%out : tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = linalg.matmul ins(%a, %b : tensor<?x?xf16>, tensor<?x?xf16>) outs(%zeros : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}"""


def test_a_size_named_like_a_keyword_stays_a_size(tmp_path):
    ck.compile(NAMED_BY_KEYWORDS, "gfx942", "block=32x32x32").save(tmp_path)
    a, b, out = random(70, 9), random(9, 33), np.full((70, 33), np.nan, np.float32)
    sizes = {"True_": 70, "lambda_": 9, "min__": 33, "min_": 33}
    launch_from_manifest(tmp_path, {"arg0": a, "arg1": b, "arg2": out}, sizes)
    assert_close(out, product(a, b))
    assert_close(ck.load(tmp_path)(a, b, device=EMULATOR), product(a, b))


def test_oversized_manifest_is_refused(tmp_path):
    (tmp_path / "kernel.json").write_bytes(b" " * (2**24 + 1))
    with pytest.raises(ck.Error, match="limit of 16777216 bytes"):
        ck.load(tmp_path)
