"""Every cell of the table of ops, types and chips does what it says."""

from pathlib import Path

import pytest

import ck_mlir as ck
from ck_mlir import capabilities, dtypes
from ck_mlir.targets import TARGETS
from support import is_emulated, shaped, target_of

OPS = {
    "gemm": lambda t: ck.Gemm.like(shaped(40, 80, dtype=t), shaped(80, 48, dtype=t)),
    "conv": lambda t: ck.Conv.like(
        shaped(2, 5, 2, 16, dtype=t), shaped(2, 24, 3, 16, dtype=t), layout="NWGC", padding=1
    ),
    "attention": lambda t: ck.Attention.like(*[shaped(1, 2, 40, 32, dtype=t)] * 3),
    "permute": lambda t: ck.Permute.like(shaped(24, 40, dtype=t), (1, 0)),
}


def pytest_generate_tests(metafunc):
    if "where" in metafunc.fixturenames:
        given = metafunc.config.getoption("--device")
        devices = [given] if given else [f"emulator:{name}" for name, target in TARGETS.items() if target.is_amd]
        # A permute only moves bytes, so one type of each size stands for the rest.
        cells = [
            (op, dtype, device)
            for op, types in capabilities.INPUT_TYPES.items()
            for dtype in ({x.size: x for x in types}.values() if op == "permute" else types)
            for device in devices
        ]
        metafunc.parametrize(("op", "dtype", "where"), cells, ids=str)


def test_cell(op, dtype, where):
    target = TARGETS[target_of(where)]
    promised, problem = capabilities.how(op, dtype, target), OPS[op](dtype.numpy)
    if promised == capabilities.REFUSED:
        with pytest.raises(ck.ScheduleError, match=f"{target} has no {target.mma_name} for {dtype}"):
            ck.compile(problem, target.name)
    elif promised == capabilities.THROUGH_IREE:
        ck.verify(ck.compile(problem, target.name, "pipeline=iree"), device=where)
    else:
        kernel = ck.compile(problem, target.name)
        launch = ck.verify(kernel, device=where).launches[0]
        assert kernel.schedule.pipeline == "tiled"
        if promised != capabilities.COPIES:
            assert kernel._program.entries[0].dispatches[0].mma.a is promised
            assert not is_emulated(where) or launch.mma_count > 0


def test_types_outside_the_table_are_refused():
    for op, types in capabilities.INPUT_TYPES.items():
        for dtype in set(dtypes.ALL) - set(types):
            with pytest.raises(ck.OperandError, match=f"{dtype.name}|{dtype.numpy.name}"):
                OPS[op](dtype.numpy)


def markdown():
    def cell(op, dtype, target):
        promised = capabilities.how(op, dtype, target)
        return "yes" if promised is dtype else promised if isinstance(promised, str) else f"as {promised}"

    rows = {}
    for op, types in capabilities.INPUT_TYPES.items():
        for dtype in types:
            rows.setdefault((op, *(cell(op, dtype, target) for target in TARGETS.values())), []).append(dtype.name)
    lines = [["Op", "Input type", *TARGETS], ["---"] * (2 + len(TARGETS))]
    lines += [[op, ", ".join(names), *cells] for (op, *cells), names in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def test_the_docs_show_the_table():
    assert markdown() in (Path(__file__).parents[1] / "docs" / "support.md").read_text(), markdown()
