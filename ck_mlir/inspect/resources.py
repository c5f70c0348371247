"""What a compiled kernel occupies on its chip."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ck_mlir.code_object import KernelCode, read_code_object
from ck_mlir.pipelines.program import Program
from ck_mlir.targets import SIMDS, Target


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


def workgroup_limits(kernel: Resources, target: Target, register_cap: int | None = None) -> dict[str, int]:
    """How many of one kernel's workgroups a compute unit has room for, by each thing that can run out."""
    assert kernel.threads
    waves, lds = -(-kernel.threads // target.wave_size), kernel.lds_bytes or 0
    vgprs, agprs, simd = kernel.vgprs or 0, kernel.agprs or 0, target.simd
    if target.split_registers:
        per_simd = {"wave slots": 10, "registers": 256 // _rounded_up(max(vgprs, agprs), 4)}
    else:
        per_simd, registers = {"wave slots": simd.wave_slots}, vgprs if target.is_amd else register_cap
        if registers is not None:
            per_simd["registers"] = simd.registers // _rounded_up(registers, simd.granule)
    return {**{name: count * SIMDS // waves for name, count in per_simd.items()}, "LDS": target.workgroups_by_lds(lds)}


def _of_code(code: KernelCode, target: Target) -> Resources:
    threads = code.workgroup_size[0] * code.workgroup_size[1] * code.workgroup_size[2]
    kernel = Resources(threads, code.lds_bytes, code.vgprs, code.agprs, code.sgprs, code.scratch_bytes)
    waves = min(workgroup_limits(kernel, target).values()) * -(-threads // target.wave_size)
    return replace(kernel, waves_per_simd=max(waves // SIMDS, 1))


def _rounded_up(count: int, unit: int) -> int:
    return -(-max(count, 1) // unit) * unit
