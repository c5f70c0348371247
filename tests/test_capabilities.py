"""Every cell of the table of ops, types and chips does what it says."""

import warnings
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


# Chips with the same matrix instructions share a column.
COLUMNS = {}
for chip in TARGETS.values():
    COLUMNS.setdefault(chip.mmas, {}).setdefault(chip.name, chip)


def pytest_generate_tests(metafunc):
    if "where" in metafunc.fixturenames:
        given = metafunc.config.getoption("--device")
        # test_radeon.py runs the other chips of a column.
        chips = [min(column) for column in COLUMNS.values() if TARGETS[min(column)].is_amd]
        devices = [given] if given else [f"emulator:{name}" for name in chips]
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
    if promised == capabilities.THROUGH_IREE:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            kernel = ck.compile(problem, target.name)
        reason = f"because {target} has no {target.mma_name}"
        assert target.family == "cpu" or (reason in str(kernel) and reason in str(caught[0].message))
        ck.verify(kernel, device=where)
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

    rows, chips = {}, [TARGETS[min(column)] for column in COLUMNS.values()]
    for op, types in capabilities.INPUT_TYPES.items():
        for dtype in types:
            rows.setdefault((op, *(cell(op, dtype, target) for target in chips)), []).append(dtype.name)
    lines = [["Op", "Input type", *map(", ".join, COLUMNS.values())], ["---"] * (2 + len(chips))]
    lines += [[op, ", ".join(names), *cells] for (op, *cells), names in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def test_the_docs_show_the_table():
    assert markdown() in (Path(__file__).parents[1] / "docs" / "support.md").read_text(), markdown()
