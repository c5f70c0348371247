"""Reports, refusals and worker processes."""

import subprocess
import sys
import warnings

import pytest

import ck_mlir as ck
from ck_mlir import compiler

torch = pytest.importorskip("torch")

import torch_support  # noqa: E402
from torch_support import check, compiled  # noqa: E402

F, normal = torch.nn.functional, torch.randn


def test_what_stays_with_torch_is_reported_and_a_product_or_a_pooling_warned_of(interpreted, capsys):
    function = torch.compile(
        lambda x: F.adaptive_avg_pool2d(x.cumsum(0), 3) + 1, backend="ck_mlir", options={"report": True}
    )
    with pytest.warns(UserWarning, match="adaptive_avg_pool2d stays with torch: the windows .* of one size"):
        function(normal(2, 2, 7, 7))
    printed = capsys.readouterr().out
    assert "1x cumsum: it has no kernel" in printed and "1x fuse(add) -> float32[2, 2, 3, 3]" in printed
    assert printed.strip() in ck.torch.report()


def test_a_refused_kernel_is_split_and_then_left_to_torch(monkeypatch):
    def refusing(op, *_, **__):
        if isinstance(op, ck.Gemm):
            raise ck.CompileError("No room. Details.")
        return torch_support.Interpreted(op)

    monkeypatch.setattr("ck_mlir.torch.backend.launcher.compile_for", refusing)
    x = normal(4, 4)
    with pytest.warns(UserWarning, match="mm stays with torch: No room"):
        torch.testing.assert_close(compiled(lambda x: (x @ x).relu(), "cpu")(x), (x @ x).relu())
    assert "1x No room" in ck.torch.report()


WITH_WORKERS = """
import torch
from ck_mlir.torch.backend import compiling, workers

def only_a_worker(_):
    made = workers.Workers(1)
    made._free.get()
    return made

print("started")
compiling.Workers = only_a_worker
sums = torch.compile(lambda x: (x.sum(0), x.sum(1)), backend="ck_mlir", options={"device": "emulator:gfx942"})
sums(torch.ones(7, 33))
"""


def test_workers_do_not_run_the_script_again_and_leave_nothing_for_a_warm_start(tmp_path, monkeypatch):
    monkeypatch.setenv("CK_MLIR_CACHE_DIR", str(tmp_path / "cache"))
    (script := tmp_path / "script.py").write_text(WITH_WORKERS)
    assert subprocess.check_output([sys.executable, script], text=True) == "started\n"
    monkeypatch.setattr("ck_mlir.pipelines.tiled.lower", None)
    runs = compiler.runs
    check(lambda x: (x.sum(0), x.sum(1)), normal(7, 33), device="emulator:gfx942", dtype=torch.float32)
    assert compiler.runs == runs


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"options": {"devise": "cpu"}}, "no option 'devise'"),
        ({"options": {"device": "emulator:gfx9"}}, "gfx9"),
        ({"mode": "reduce-overhead"}, "modes are Inductor's"),
    ],
)
def test_refusals(settings, complaint):
    torch.compiler.reset()
    with pytest.raises(Exception, match=complaint), warnings.catch_warnings(action="ignore"):
        torch.compile(lambda x: x + 1, backend="ck_mlir", **settings)(normal(3))
