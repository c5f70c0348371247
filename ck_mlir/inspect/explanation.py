"""A kernel's printed form: what it is, what it occupies, and what should limit its speed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ck_mlir.artifacts.parts import Parts
from ck_mlir.errors import DeviceError
from ck_mlir.inspect.estimate import estimate
from ck_mlir.inspect.main_loop_mix import find_main_loop, hot_path, instructions_of, mix
from ck_mlir.inspect.resources import Resources, workgroup_limits
from ck_mlir.pipelines.program import Dispatch, Limit, Program
from ck_mlir.targets import Target

if TYPE_CHECKING:
    from ck_mlir.emulator import Instruction

Row = tuple[str, str]  # a label and its text


def explain(parts: Parts, resources: Resources) -> str:
    program = parts.program
    rows = [("target", program.target.label), ("schedule", str(program.schedule)), ("note", program.note)]
    lines = [parts.title, *_table([*rows, ("estimate", estimate(parts))])]
    dispatches = {x.symbol: x for entry in program.entries for x in entry.dispatches}
    for symbol in dispatches or resources.kernels:
        own = resources.kernels[symbol]
        limits = workgroup_limits(own, program.target, _register_cap(parts, symbol))
        rows = [*_use(program, symbol), *_footprint(own, limits, program.target)]
        dispatch = dispatches.get(symbol)
        rows.append(_code(parts, symbol, multiplies=dispatch is None or dispatch.mma is not None))
        if dispatch is None:
            rows.append(("grid", "chosen by IREE"))
        else:
            rows.append(("grid", _grid(dispatch, program.target, min(limits.values()))))
        lines += [f"kernel {symbol}", *_table(rows)]
    if not resources.kernels and program.schedule.pipeline == "iree":
        lines += _table([("kernels", "IREE chooses their number, resources and grids; see kernel.asm")])
    return "\n".join(lines)


def _table(rows: list[Row]) -> list[str]:
    return [f"  {label:<11}{text}" for label, text in rows if text]


def _use(program: Program, symbol: str) -> Iterator[Row]:
    """Among several variants, when this kernel's is taken, and how its schedule differs."""
    entry = next((entry for entry in program.entries if any(x.symbol == symbol for x in entry.dispatches)), None)
    if entry is None or len(program.entries) == 1:
        return
    regions = ", or ".join(" and ".join(map(_limit, region)) for region in entry.regions)
    units = sorted(set(entry.multiples.values()), reverse=True)
    divided = {unit: ", ".join(name for name in entry.multiples if entry.multiples[name] == unit) for unit in units}
    conditions = [regions] * bool(regions) + [f"{unit} divides {names}" for unit, names in divided.items()]
    yield "used when", "; ".join(conditions) or "no other variant applies"
    yield "schedule", str(entry.schedule or "")


def _limit(limit: Limit) -> str:
    if limit.most is None:
        return f"{limit.measure} >= {limit.least}"
    return f"{limit.least} <= " * bool(limit.least) + f"{limit.measure} <= {limit.most}"


def _register_cap(parts: Parts, symbol: str) -> int | None:
    """NVIDIA's driver assigns the registers, up to a number that the PTX may state."""
    cap = re.search(rf"\.entry {re.escape(symbol)}\([^{{]*\.maxnreg (\d+)", parts.binary.assembly or "")
    return int(cap[1]) if cap else None


def _footprint(own: Resources, limits: dict[str, int], target: Target) -> Iterator[Row]:
    assert own.threads
    if target.is_amd:
        registers = f"{own.vgprs} VGPRs, {own.agprs} AGPRs, {own.sgprs} SGPRs, {own.scratch_bytes} bytes of scratch"
    else:
        registers = "registers assigned by NVIDIA's driver"
    yield "resources", f"{own.threads} threads, {own.lds_bytes} bytes of LDS, {registers}"
    resident = min(limits.values())
    waves = f" ({_count(own.waves_per_simd, 'wave')} per SIMD)" if own.waves_per_simd else ""
    tightest = " and ".join(name for name, count in limits.items() if count == resident)
    yield "occupancy", f"{_count(resident, 'workgroup')} per compute unit{waves}, limited by {tightest}"


def _code(parts: Parts, symbol: str, multiplies: bool) -> Row:
    """The instructions of the loop that multiplies or, if there is none, of the whole kernel."""
    label = "main loop" if multiplies else "code"
    if parts.binary.hsaco is None:
        return label, "not counted: NVIDIA's driver makes the machine code when it loads the PTX"
    try:
        instructions = instructions_of(parts.binary.hsaco, symbol)
    except DeviceError as error:
        return label, f"not counted: {error}"
    if not (loop := find_main_loop(instructions)):
        return "code", _counts(instructions, parts.program.target)
    hot = hot_path(loop)
    skipped = f"; {len(loop) - len(hot)} more run only where needed, as for masking"
    return label, _counts(hot, parts.program.target) + skipped * (len(hot) < len(loop))


def _counts(instructions: Sequence[Instruction], target: Target) -> str:
    kinds = (f"{count} {kind.replace('MFMA', target.mma_name)}" for kind, count in mix(instructions).items())
    return f"{len(instructions)} instructions: {', '.join(kinds)}"


def _grid(dispatch: Dispatch, target: Target, resident: int) -> str:
    units, workload = target.compute_units, dispatch.workload
    if workload is None or not all(x.is_constant for x in (dispatch.grid, *workload)):
        return f"{dispatch.grid} workgroups; the chip holds {units * resident} at once"
    grid, tiles, steps, longest = map(int, (dispatch.grid, *workload))
    return (
        f"{_count(grid, 'workgroup')} for {_count(tiles, 'tile')} of {_count(steps, 'step')}; "
        f"the busiest of {units} compute units takes {_count(longest, 'step')}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
