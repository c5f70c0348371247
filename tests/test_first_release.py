"""The two promises to users of the first release: their programs keep working, and what they stored still opens."""

import dataclasses
import json
import shutil

import pytest

import ck_mlir as ck
from ck_mlir import compiler, dialects, pipelines
from ck_mlir.artifacts import first_release, winners
from ck_mlir.artifacts.op_keys import key_of
from ck_mlir.inspect.resources import Resources
from ck_mlir.launch.checks import check_limits
from ck_mlir.launch.recording import Launch
from ck_mlir.targets import as_target
from ck_mlir.tuning.results import Trial, Tuning
from ck_mlir.verification.checker import Verification
from first_release import KERNELS, OPS, A, B, command_interface, python_interface, recorded, unpack_stored
from support import ROOT, target_of

GFX942 = as_target("gfx942")


def breaks(old, new):
    """How a call that suited the old parameters could fail, or mean something else, with the new."""

    def positional(parameters):
        return [x for x in parameters if "POSITIONAL" in x[1]]

    by_name, problems = {x[0]: x for x in new}, []
    for position, (name, kind, default) in enumerate(old):
        if "POSITIONAL" in kind:
            match = (positional(new)[position:] or [None])[0]
            same = match and (match[:2] == [name, kind] or (kind == "POSITIONAL_ONLY" and match[1] != "VAR_POSITIONAL"))
        else:
            match = by_name.get(name)
            same = match and match[1] in (kind, "POSITIONAL_OR_KEYWORD")
        if not same or default not in (None, match[2]):
            problems.append(f"{name} has changed")
        if match:
            by_name.pop(match[0], None)
    return problems + [f"{x[0]} is new, and required" for x in by_name.values() if x[2] is None and "VAR" not in x[1]]


@pytest.mark.parametrize(
    "new",
    [
        [["b", "POSITIONAL_OR_KEYWORD", "1"], ["a", "POSITIONAL_OR_KEYWORD", None]],
        [["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "2"]],
        [["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "1"]],
        [["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"], ["c", "KEYWORD_ONLY", None]],
    ],
    ids=["order", "default", "kind", "required"],
)
def test_a_break_is_noticed(new):
    assert breaks([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]], new)


def test_public_names_keep_their_parameters():
    pytest.importorskip("torch")
    then, now = recorded("python"), python_interface()
    assert then.keys() <= now.keys()
    assert {name: found for name in then if (found := breaks(then[name], now[name]))} == {}


@pytest.mark.parametrize(
    ("result", "attributes"),
    [
        (Tuning, "target trials timed_on path schedule"),
        (Trial, "schedule milliseconds problem"),
        (Verification, "device elements max_error launches"),
        (Resources, "threads lds_bytes vgprs agprs sgprs scratch_bytes waves_per_simd kernels"),
        (Launch, "name device schedule grid block instructions mma_count mma_counts opcodes"),
        (Launch, "global_bytes_read global_bytes_written lds_bank_conflicts"),
    ],
)
def test_results_keep_their_attributes(result, attributes):
    assert set(attributes.split()) <= {*dir(result), *(x.name for x in dataclasses.fields(result))}


def test_commands_keep_their_flags_and_positionals():
    for command, then in recorded("commands").items():
        assert set(then) <= set(command_interface(command)), command


@pytest.mark.parametrize(("case", "printed"), recorded("schedules").items(), ids=list(recorded("schedules")))
def test_printed_schedules_are_still_honoured(case, printed):
    name, target = case.split(" on ")
    linalg = dialects.build(OPS[name])
    for text in printed:
        schedule = ck.Schedule.parse(text)
        assert str(schedule) == text
        applied = pipelines.ranked(linalg, as_target(target), schedule, {})[0].schedule
        assert set(text.split(",")) <= set(str(applied).split(","))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack_stored(tmp_path_factory.mktemp("stored"))


def check(loaded, name, device):
    """A loaded kernel has no op, so it borrows the one that it was compiled from."""
    ck.verify(ck.Kernel(OPS[name], loaded.mlir, loaded._program, loaded._binary), device=device)


@pytest.mark.parametrize(("name", "target"), [x[:2] for x in KERNELS])
def test_saved_kernels_open_print_and_run(stored, name, target, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "compile_module", None)
    loaded = ck.load(stored / f"{name} on {target}")
    assert str(loaded).startswith(repr(OPS[name])) and str(loaded.schedule) in str(loaded)
    loaded.save(tmp_path)
    assert ck.load(tmp_path)._parts.program == loaded._parts.program
    if target != "sm_90a":
        check(loaded, name, f"emulator:{target}")


def test_saved_kernels_run_on_a_gpu(stored, device):
    if device.startswith("emulator"):
        pytest.skip("needs a GPU")
    for name, target, _ in KERNELS:
        if target == target_of(device):
            check(ck.load(stored / f"{name} on {target}"), name, device)


def test_saved_kernel_refuses_a_grid_that_it_cannot_launch(stored):
    program = ck.load(stored / "grouped on gfx942")._program
    sizes = dict.fromkeys([*program.signature.symbols, "_groups"], 1)
    check_limits(program, program.entries[-1], {**sizes, "_tiles": 2**26 - 1})
    with pytest.raises(ck.OperandError, match=r"67108864 workgroups.*Compile kernel\.mlir again"):
        check_limits(program, program.entries[-1], {**sizes, "_tiles": 2**26})


@pytest.fixture
def tuned(stored, tmp_path, monkeypatch):
    """The folder of the first release's tuning results."""
    monkeypatch.setattr(winners, "_folder", lambda: tmp_path / "tuning")
    first_release.is_restated.cache_clear()
    yield shutil.copytree(stored / "tuning", tmp_path / "tuning")
    first_release.is_restated.cache_clear()


def mark_of(op):
    found = winners.winner(op, dialects.build(op), GFX942)
    return found and found.schedule.split_k - 2


@pytest.mark.filterwarnings("error")
def test_tuning_results_are_found_for_their_own_ops_alone(tuned):
    """If an op's linalg has changed, the sample of its kind in artifacts/first_release.py must have changed too."""
    changed = {type(op) for op in OPS.values() if not winners.files_of(op, dialects.build(op), GFX942)}
    assert changed == {type(op) for op in OPS.values() if first_release.is_restated(type(op))}
    for number, op in enumerate(OPS.values()):
        assert type(op) in changed or mark_of(op) == number
    untuned = ck.Gemm.like(A, B, epilogue=ck.relu)
    assert repr(untuned) == repr(OPS["gemm"])
    assert ck.Gemm in changed or mark_of(untuned) is None


def test_tuning_results_are_found_after_the_linalg_has_changed(tuned, monkeypatch):
    monkeypatch.setattr(dialects, "build", lambda op, build=dialects.build: build(op) + "// printed another way\n")
    for name in "bilinear", "grouped", "backward data", "causal attention", "permute":
        with pytest.warns(UserWarning, match="an earlier release tuned.*Its winner is tried"):
            assert mark_of(OPS[name]) == list(OPS).index(name)
    with pytest.warns(UserWarning, match="None of them is used"):
        assert mark_of(OPS["gelu"]) is None  # several results have its types and sizes
    with pytest.warns(UserWarning, match="an earlier release tuned"):
        assert ck.compile(OPS["permute"], "gfx942").schedule.split_k is None  # which does not fit a permute


def test_keys_of_tuning_results_do_not_change():
    """Users' results are filed under these. If an op's fields change, `key_of` must give it the key that it had."""
    keys = {name: key_of(op) for name, op in OPS.items()}
    assert len(set(keys.values())) == len(keys)
    assert keys == json.loads((ROOT / "tests" / "formats" / "tuning-keys.json").read_text())
