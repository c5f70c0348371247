"""The tuner. Where there is no GPU, the emulator poses as one, and a table of times stands in for its clock."""

import dataclasses
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import compiler, dialects, settings, timing
from ck_mlir.api import specialization
from ck_mlir.artifacts import winners
from ck_mlir.runtime import open_device
from ck_mlir.targets import as_target
from ck_mlir.tuning import candidates, search
from ck_mlir.verification.products import ProductOracle
from support import ROOT

EMULATOR, SAMPLE = "emulator:gfx942", ROOT / "tests" / "formats" / "tuning-1.json"
A, B = np.random.default_rng(0).standard_normal((2, 64, 128)).astype(np.float16)
OP = ck.Gemm.like(A, B.T)
TIMES = {"block=32x32x64": 3.0, "block=64x64x32": 1.0, "block=64x32x64": 2.0}


@pytest.fixture(autouse=True)
def own_winners(tmp_path, monkeypatch):
    monkeypatch.setattr(winners, "_folder", lambda: tmp_path / "tuning")
    yield
    specialization.forget()


@pytest.fixture
def timed(monkeypatch):
    """The blocks that have been timed, in order."""
    posing, log = SimpleNamespace(name=EMULATOR, kind="hip", description="a GPU"), []

    def time_kernel(kernel, *arguments, **options):
        log.append(f"block={'x'.join(map(str, kernel.schedule.block))}")
        return TIMES.get(log[-1], 4.0)

    monkeypatch.setattr(search, "_place", lambda *_: (posing, as_target("gfx942")))
    monkeypatch.setattr(timing, "time_kernel", time_kernel)
    return log


def stored_path():
    return winners.path_of(OP, dialects.build(OP), as_target("gfx942"))


def eager_block():
    with ck.record() as launches:
        ck.gemm(A, B.T, device=EMULATOR)
    return launches[0].schedule.block


@pytest.mark.parametrize(
    ("prefix", "product", "users"),
    [
        ("mi308x", "AMD Instinct MI308X", ["mi308x"]),
        ("gfx942", "AMD Instinct MI300X", ["gfx942"]),
        ("gfx942", "AMD Instinct MI308X", ["gfx942", "mi308x"]),  # tuned there, under the chip's name
    ],
)
def test_a_product_takes_only_the_winners_that_were_timed_on_it(prefix, product, users):
    linalg, best = dialects.build(OP), ck.Schedule(block=(32, 32, 32))
    winners.write(winners.path_of(OP, linalg, as_target(prefix)), winners.Record(repr(OP), product, {}, {}, best))
    assert [x for x in ("gfx942", "mi308x") if winners.winner(OP, linalg, as_target(x))] == users


def test_a_product_is_not_tuned_on_another_of_its_chip():
    with pytest.raises(ck.DeviceError, match="the target is mi308x, but emulator:gfx942"):
        ck.tune(OP, "mi308x", device="emulator:gfx942")


def test_without_a_gpu_the_model_ranks_and_says_so():
    with pytest.warns(UserWarning, match="no gfx908 here.*static model"):
        result = ck.tune(OP, "mi100", candidates=2, progress=False)
    assert "static model, not timed" in str(result)
    assert (result.timed_on, result.path, len(result.trials), winners.exist()) == (None, None, 2, False)
    runs = compiler.runs
    assert ck.compile(OP, "mi100").schedule == result.schedule
    assert compiler.runs == runs


def test_without_a_gpu_the_model_ranks_the_candidates_that_are_given():
    op = ck.Gemm.like(np.empty((3840, 4096), "f2"), np.empty((4096, 4096), "f2").T)
    best_first = [ck.Schedule.parse(x) for x in ("block=256x128x32", "block=32x32x32", "block=512x512x128")]
    for given in best_first, best_first[::-1]:
        with pytest.warns(UserWarning, match="static model"):
            result = ck.tune(op, "gfx908", candidates=given, progress=False)
        assert [trial.schedule for trial in result.trials] == best_first


@pytest.mark.parametrize(
    "op",
    [
        ck.Attention.like(*[np.empty((8, 16, 4096, 64), "f2")] * 3),
        ck.Permute.like(np.empty((4096, 4096), "f2"), (1, 0)),
        ck.Softmax.like(np.empty((4096, 4096), "f2")),
    ],
    ids=["attention", "permute", "rows"],
)
def test_every_family_ranks_given_candidates_as_it_ranks_its_own(op):
    linalg, target, iree = dialects.build(op), as_target("gfx942"), ck.Schedule(pipeline="iree")
    best, *_, worst = candidates.propose(linalg, target, 16, {})
    assert candidates.propose(linalg, target, [iree, worst, best], {}) == [best, worst, iree]


def test_candidates_vary_the_block_and_the_split():
    op = ck.Gemm.like(np.empty((256, 16384), "f2"), np.empty((16384, 256), "f2"))
    proposed = candidates.propose(dialects.build(op), as_target("h100"), 16, {})
    assert len(set(proposed)) == 16
    assert len({x.block for x in proposed}) > 4 and len({x.split_k for x in proposed}) > 2


def test_later_calls_use_the_winner(timed):
    assert ck.compile(OP, "gfx942").schedule.block == eager_block() != (64, 64, 32)
    result = ck.tune(OP, candidates=[*TIMES, "block=512x512x128"])
    assert [trial.milliseconds for trial in result.trials] == [1.0, 2.0, 3.0, None]
    assert result.trials[-1].problem and "Timed on a GPU" in str(result)
    assert ck.compile(OP, "gfx942").schedule.block == eager_block() == (64, 64, 32)
    assert ck.compile(OP, "gfx942", "pipeline=tiled").schedule.block != (64, 64, 32)


def test_a_winner_outlasts_a_change_of_the_linalg(timed, monkeypatch):
    first = ck.tune(OP, candidates=TIMES).path
    assert ck.compile(dialects.build(OP), "gfx942").schedule.block == (64, 64, 32)
    monkeypatch.setattr(dialects, "build", lambda op, build=dialects.build: build(op) + "// printed another way\n")
    specialization.forget()
    assert ck.compile(OP, "gfx942").schedule.block == eager_block() == (64, 64, 32)
    second = ck.tune(OP, candidates=TIMES).path
    assert (len(timed), first.exists(), second.exists()) == (3, False, True)


def test_numpy_computes_the_reference_once(timed, monkeypatch):
    calls, expected = [], ProductOracle.bounds
    monkeypatch.setattr(ProductOracle, "bounds", lambda *arguments: calls.append(1) or expected(*arguments))
    ck.tune(OP, candidates=TIMES)
    assert (len(timed), len(calls)) == (3, 1)


def test_interrupted_run_keeps_its_measurements(timed, monkeypatch):
    def interrupt_the_last(kernel, *arguments, real=timing.time_kernel, **options):
        if len(timed) == 2:
            raise KeyboardInterrupt
        return real(kernel)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(timing, "time_kernel", interrupt_the_last)
        ck.tune(OP, candidates=TIMES)
    assert winners.read(stored_path()).winner is None
    assert ck.tune(OP, candidates=TIMES).schedule.block == (64, 64, 32)
    assert sorted(timed) == sorted(TIMES)


def test_wrong_kernel_cannot_win(timed, monkeypatch):
    def sabotage(linalg, target, schedule, real=candidates.lower_and_compile):
        wrong = dialects.build(ck.Gemm.like(A, B.T, epilogue=lambda c: 1.01 * c))
        return real(wrong if schedule.block == (64, 64, 32) else linalg, target, schedule)

    monkeypatch.setattr(candidates, "lower_and_compile", sabotage)
    with pytest.warns(UserWarning, match="is wrong"):
        result = ck.tune(OP, candidates=TIMES)
    assert result.schedule.block == (64, 32, 64)
    assert result.trials[-1].problem == "its results are wrong"


def test_groups_are_tuned_at_the_given_sizes(timed):
    b = B.T.copy()
    op = ck.GroupedGemm.like([A], [b])
    with pytest.raises(ck.OperandError, match="each of k, m, n"):
        ck.tune(op, sizes={"m": 8})
    ck.tune(op, candidates=["block=64x64x64"], sizes={"m": 8, "n": 8, "k": 16, "groups": 2})
    with ck.record() as launches:
        ck.grouped_gemm([A], [b], device=EMULATOR)
    assert launches[0].schedule == ck.compile(op, "gfx942", "block=64x64x64").schedule


def test_dask_cluster_compiles_into_the_local_cache(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    options["env"] = {"CK_MLIR_CACHE_DIR": str(settings.cache_dir())}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        monkeypatch.setenv("CK_MLIR_CACHE_DIR", str(tmp_path / "local"))
        runs = compiler.runs
        result = ck.tune(
            OP, device=EMULATOR, candidates=["block=64x64x32", "block=512x512x128"], executor=client.get_executor()
        )
    assert [bool(trial.problem) for trial in result.trials] == [False, True]
    specialization.forget()
    ck.verify(ck.compile(OP, "gfx942", result.schedule), device=EMULATOR)
    assert compiler.runs == runs


def test_on_a_gpu():
    if open_device("auto").kind == "cpu":
        pytest.skip("needs a GPU")
    op = ck.Gemm.like(np.empty((512, 8192), "f2"), np.empty((512, 8192), "f2").T)
    result = ck.tune(op, candidates=8)
    assert result.timed_on and not any(trial.problem for trial in result.trials)
    assert ck.compile(op).schedule == result.schedule


def test_first_version_of_the_format_is_still_read():
    record = winners.read(SAMPLE)
    assert record.milliseconds[record.winner] == 1.0 and record.winner.block == (64, 64, 32)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda x: x[:50], "not JSON"),
        (lambda x: x.replace("ck_mlir tuning", "ck_mlir kernel"), "not a ck_mlir tuning"),
        (lambda x: x.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda x: x.replace("64x64x32", "64x64x64"), "checksum"),
    ],
)
def test_bad_file_is_refused_by_name(change, complaint):
    stored_path().parent.mkdir()
    shutil.copy(SAMPLE, stored_path()).write_text(change(SAMPLE.read_text()))
    with pytest.raises(ck.Error, match=f"{stored_path().name}.*{complaint}"):
        ck.compile(OP, "gfx942")


def test_winner_that_no_longer_fits_is_refused_by_name():
    winners.write(stored_path(), dataclasses.replace(winners.read(SAMPLE), winner=ck.Schedule(block=(512, 512, 128))))
    with pytest.raises(ck.Error, match=f"{stored_path().name} has a winner that no longer fits"):
        ck.compile(OP, "gfx942")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"device": "cpu"}, "nothing to tune"),
        ({"device": EMULATOR, "target": "gfx90a"}, "is a gfx942"),
        ({"device": EMULATOR, "candidates": 2.5}, "a number, or a list"),
        ({"device": EMULATOR, "progress": "no"}, "True or False"),
        ({"device": EMULATOR, "executor": 4}, "Executor"),
        ({"device": EMULATOR, "candidates": 0}, "nothing to try"),
        ({"device": EMULATOR, "candidates": ["block=512x512x128"]}, "none of the 1 candidates"),
    ],
)
def test_refusals(options, complaint):
    with pytest.raises(ck.Error, match=complaint):
        ck.tune(OP, **options)
