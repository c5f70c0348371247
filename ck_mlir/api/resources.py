"""What a compiled kernel occupies on its chip."""

from __future__ import annotations

from dataclasses import dataclass, field

from ck_mlir.code_object import KernelCode, read_code_object
from ck_mlir.pipelines.program import Program
from ck_mlir.targets import Target

_SIMDS = 4


@dataclass(frozen=True)
class Resources:
    """For a module with several kernels, the most that any of them needs.

    Registers and scratch are known on AMD chips. NVIDIA's driver only assigns them when it loads the PTX.
    """

    threads: int | None = None
    lds_bytes: int | None = None
    vgprs: int | None = None  # from gfx90a on, this includes the AGPRs
    agprs: int | None = None
    sgprs: int | None = None
    scratch_bytes: int | None = None
    waves_per_simd: int | None = None  # as registers and LDS allow
    kernels: dict[str, Resources] = field(default_factory=dict, repr=False)  # each one's own, by symbol


def read_resources(program: Program, hsaco: bytes | None) -> Resources:
    if hsaco:
        kernels = {name: _of_code(code, program.target) for name, code in read_code_object(hsaco).kernels.items()}
    else:
        kernels = {x.symbol: Resources(x.threads, x.lds_bytes) for entry in program.entries for x in entry.dispatches}
    columns = {name: [vars(x)[name] for x in kernels.values()] for name in vars(Resources()) if name != "kernels"}
    worst = {name: (min if name == "waves_per_simd" else max)(x) for name, x in columns.items() if x and None not in x}
    return Resources(**worst, kernels=kernels)


def _of_code(code: KernelCode, target: Target) -> Resources:
    threads = code.workgroup_size[0] * code.workgroup_size[1] * code.workgroup_size[2]
    if target.split_registers:
        by_registers = min(256 // _rounded_up(max(code.vgprs, code.agprs), 4), 10)
    else:
        by_registers = min(512 // _rounded_up(code.vgprs, 8), 8)
    waves = -(-threads // target.wave_size)
    workgroups = min(by_registers * _SIMDS // waves, target.lds_bytes // max(code.lds_bytes, 1))
    occupancy = max(workgroups * waves // _SIMDS, 1)
    return Resources(threads, code.lds_bytes, code.vgprs, code.agprs, code.sgprs, code.scratch_bytes, occupancy)


def _rounded_up(count: int, unit: int) -> int:
    return -(-max(count, 1) // unit) * unit
