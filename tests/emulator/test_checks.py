"""Each check must catch its mistake, and let the corrected code pass."""

from dataclasses import replace

import numpy as np
import pytest
from emulator.toolchain import LDS_BYTES, assemble, compile_ir, run

from ck_mlir import emulator
from ck_mlir.code_object import read_code_object
from ck_mlir.emulator.dispatch import Dispatch
from ck_mlir.emulator.program import Program, load_module
from ck_mlir.errors import DeviceError, EmulatorFault

LOAD = "global_load_dword v0, v1, s[16:17]"
OWN_SLOT = "v_lshlrev_b32 v1, 2, v40; v_xor_b32 v2, 0x100, v1"  # v2 is the other wave's slot.
LDS_DONE = "s_waitcnt lgkmcnt(0)"
INTO_LDS = "v_readfirstlane_b32 s8, v1; s_mov_b32 m0, s8; buffer_load_dword v3, s[16:19], 0 offen lds"

# A snippet with a hole, what the hole holds when wrong and when right, and the complaint.
MISTAKES = {
    "global overrun": (
        "global_load_dword v0, v1, s[16:17] offset:{}",
        "253",
        "252",
        "outside every allocation",
    ),
    "global underrun": (
        "global_store_byte v1, v0, s[16:17] offset:{}",
        "-1",
        "0",
        "outside every allocation",
    ),
    "scalar overrun": ("s_load_dword s8, s[16:17], {}", "256", "252", "outside every allocation"),
    "descriptor too long": (
        "s_movk_i32 s18, {}; buffer_load_dword v0, off, s[16:19], 0 offset:256",
        "512",
        "256",
        "outside every allocation",
    ),
    "straddle": ("buffer_load_dwordx2 v[0:1], off, s[16:19], 0 offset:{}", "250", "256", "straddle"),
    "atomic straddle": (
        "s_movk_i32 s18, {}; buffer_atomic_add_x2 v[0:1], off, s[16:19], 0",
        "4",
        "8",
        "straddle",
    ),
    "soffset": ("buffer_load_dword v0, off, s[16:19], 64 offset:{}", "192", "188", "depends on soffset"),
    "soffset wraps": (
        "v_mov_b32 v1, -4; buffer_load_dword v0, v1, s[16:19], {} offen",
        "8",
        "0",
        "depends on soffset",
    ),
    "LDS overrun": ("ds_read_b32 v0, v1 offset:{}", LDS_BYTES - 3, LDS_BYTES - 4, "outside the workgroup's"),
    "scratch overrun": ("scratch_load_dword v0, off, off offset:{}", "1024", "60", "scratch offset 1024"),
    "misaligned atomic": ("global_atomic_add v1, v0, s[16:17] offset:{}", "2", "4", "not aligned"),
    "vector wait": (
        f"{LOAD}; global_store_dword v1, v1, s[16:17]; s_waitcnt vmcnt({{}}); v_mov_b32 v2, v0",
        "2",
        "1",
        "missing s_waitcnt vmcnt: v0 is still being loaded by `global_load_dword",
    ),
    "wait on one path only": (
        f"""{LOAD}; v_readfirstlane_b32 s8, v40; s_cmp_eq_u32 s8, 0; s_cbranch_scc0 join
        global_load_dword v3, v1, s[16:17]
        join: s_waitcnt vmcnt({{}}); v_mov_b32 v2, v0""",
        "1",
        "0",
        "wave 1: missing s_waitcnt vmcnt",
    ),
    "a full counter is a wait": (
        f"{LOAD}; .rept {{}}; global_load_dword v3, v1, s[16:17]; .endr; v_mov_b32 v2, v0",
        "62",
        "63",
        "missing s_waitcnt vmcnt: v0",
    ),
    "overwriting a pending load": (f"{LOAD}; {{}}", "ds_read_b32 v0, v1", LOAD, "missing s_waitcnt vmcnt"),
    "LDS wait": ("ds_read_b32 v0, v1; s_waitcnt {}(0); v_mov_b32 v2, v0", "vmcnt", "lgkmcnt", "lgkmcnt: v0"),
    "scalar loads are unordered": (
        "s_load_dword s8, s[16:17], 0; s_load_dword s9, s[16:17], 0; s_waitcnt lgkmcnt({}); v_mov_b32 v0, s8",
        "1",
        "0",
        "lgkmcnt: s8",
    ),
    "load into LDS": (
        f"{OWN_SLOT}; {INTO_LDS}; s_waitcnt {{}}(0); ds_read_b32 v0, v1",
        "lgkmcnt",
        "vmcnt",
        "vmcnt",
    ),
    "read after write": (
        f"{OWN_SLOT}; ds_write_b32 v1, v0; {LDS_DONE}; {{}}; ds_read_b32 v0, v2",
        "s_nop 0",
        "s_barrier",
        "LDS race .* no barrier",
    ),
    "write after read": (
        f"{OWN_SLOT}; ds_read_b32 v3, v2; {LDS_DONE}; {{}}; ds_write_b32 v1, v0",
        "s_nop 0",
        "s_barrier",
        "LDS race",
    ),
    "write after write": (
        f"{OWN_SLOT}; ds_write_b8 v1, v0; ds_write_b8 v2, v0 offset:{{}}",
        "0",
        "1",
        "LDS race",
    ),
    "one store, two values": ("v_and_b32 v1, 63, v40; ds_write_b8 v1, {}", "v40", "v1", "different value"),
    "write pending at a barrier": (
        f"{OWN_SLOT}; ds_write_b32 v1, v0; {{}}; s_barrier; {LDS_DONE}; ds_read_b32 v0, v2",
        "s_nop 0",
        LDS_DONE,
        "`ds_write_b32 v1, v0` at pc 0x[0-9a-f]+ lacks an s_waitcnt before the barrier",
    ),
    "read pending at a barrier": (
        f"{OWN_SLOT}; ds_read_b32 v3, v2; {{}}; s_barrier; ds_write_b32 v1, v0",
        "s_nop 0",
        LDS_DONE,
        "lacks an s_waitcnt",
    ),
    "load into LDS pending at a barrier": (
        f"{OWN_SLOT}; {INTO_LDS}; s_waitcnt {{}}(0); s_barrier; ds_read_b32 v0, v2",
        "lgkmcnt",
        "vmcnt",
        "lacks an s_waitcnt",
    ),
    "trap": ("s_cmp_eq_u32 0, {}; s_cbranch_scc1 fine; s_trap 2; fine:", "1", "0", "trapped"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake(mistake: str) -> None:
    code, wrong, right, complaint = MISTAKES[mistake]
    memory = np.zeros(192, np.uint32)[64:128]  # Nothing else can be allocated next to it.
    run(code.format(right), memory=memory, waves=2, groups=2)
    with pytest.raises(EmulatorFault, match=complaint):
        run(code.format(wrong), memory=memory, waves=2, groups=2)


def test_lanes_of_one_wave_need_no_barrier() -> None:
    result = run(f"{OWN_SLOT}; ds_write_b32 v1, v40; v_xor_b32 v1, 4, v1; ds_read_b32 v0, v1", waves=2)
    np.testing.assert_array_equal(result.v[0], np.arange(128) ^ 1)


def test_a_prefetch_may_go_unused() -> None:
    hsaco = assemble("s_load_dwordx2 s[8:9], s[0:1], 0; s_waitcnt lgkmcnt(0); global_load_ubyte v1, v0, s[8:9]")
    assert emulator.launch(hsaco, [np.zeros(64, np.uint8), 0], block=(64,)).global_bytes_read == 64


def test_checks_can_be_turned_off() -> None:
    result = run(f"{LOAD}; v_mov_b32 v2, v0", memory=np.uint32([5]), options=emulator.Options(checks=False))
    assert result.v[2, 0] == 5


def test_a_fault_says_where() -> None:
    hsaco = assemble("s_cmp_eq_u32 s2, 2; s_cbranch_scc0 fine; s_trap 2; fine:")
    _, branch, trap, end, *_ = emulator.disassemble(hsaco)["test"]
    assert (branch.mnemonic, branch.size, branch.target) == ("s_cbranch_scc0", 4, end.address)
    with pytest.raises(EmulatorFault) as caught:
        emulator.launch(hsaco, [0, 0], grid=(4,), block=(64,))
    assert str(caught.value) == (
        f"test: `s_trap 2` at pc {trap.address:#x}, workgroup (2, 0, 0), wave 0: the kernel trapped."
    )


def test_an_endless_loop_is_stopped() -> None:
    with pytest.raises(EmulatorFault, match="after 500 instructions"):
        run("again: s_branch again", options=emulator.Options(max_instructions=500))


def test_everything_unknown_is_listed_at_once_even_if_never_reached() -> None:
    code = """s_endpgm; v_cubeid_f32 v0, v0, v0, v0; buffer_load_dword v0, v1, s[0:3], 0 idxen
        s_mov_b64 s[0:1], src_shared_base"""
    with pytest.raises(EmulatorFault, match=r"(?s)v_cubeid_f32.*modifier idxen.*operand src_shared_base"):
        emulator.launch(assemble(code), [0, 0])


@pytest.mark.parametrize(
    ("arguments", "shape", "complaint"),
    [
        ([0], {}, "takes 2 arguments, not 1"),
        ([0, np.float32(1)], {}, "has 8 bytes, but this float32 needs 4"),
        ([0, 2**64], {}, "needs 9"),
        ([0, np.zeros(8)[::2]], {}, "contiguous"),
        ([0, 0], {"block": (2048,)}, "compiled for workgroups of"),
        ([0, 0], {"grid": (2**26,), "block": (64,)}, "67108864 workgroups of 64 threads along x; HIP takes 1 to"),
        ([0, 0], {"grid": (1, 1, 2**31), "block": (1, 1, 2)}, "threads along z"),
        ([0, 0], {"grid": (4, 0)}, "0 workgroups of 1 threads along y"),
        ([0, 0], {"kernel": "other"}, "Choose from test"),
        ([0, 0], {"dynamic_lds_bytes": 65537}, "needs 65537 bytes of LDS; gfx942 has 65536"),
    ],
)
def test_bad_launches_are_refused(arguments: list, shape: dict, complaint: str) -> None:
    with pytest.raises(EmulatorFault, match=complaint):
        emulator.launch(assemble(""), arguments, **shape)


def test_other_chips_and_other_files_are_refused() -> None:
    with pytest.raises(EmulatorFault, match="is for gfx1030"):
        emulator.launch(compile_ir("define amdgpu_kernel void @k() { ret void }", "gfx1030"), [])
    for junk in (b"", b"not an ELF file", assemble("")[:600]):
        with pytest.raises(DeviceError, match="not an AMD GPU code object"):
            read_code_object(junk)


def test_gfx12_has_sixteen_bits_for_a_workgroups_y() -> None:
    hsaco, last = assemble("", "gfx1201"), emulator.Options(workgroups=(2**16 - 1,))
    assert emulator.launch(hsaco, [0, 0], grid=(1, 2**16), block=(32,), options=last).instructions
    with pytest.raises(EmulatorFault, match="up to 65536 workgroups along y and z"):
        emulator.launch(hsaco, [0, 0], grid=(1, 2**16 + 1), block=(32,), options=last)


def test_a_workgroup_must_fit_the_chips_register_file() -> None:
    """LLVM would not compile such a kernel, so this one's metadata is changed."""

    def dispatch(chip: str) -> Dispatch:
        program = load_module(assemble("", chip)).program(None)
        greedy = Program(replace(program.kernel, vgprs=160), program.chip, program.image)
        return Dispatch(greedy, (1,), (1024,), [bytes(8)] * 2)

    assert dispatch("gfx1151").run([], emulator.Options()).instructions
    with pytest.raises(EmulatorFault, match="needs 1280 registers per lane of a SIMD; gfx1150 has 1024"):
        dispatch("gfx1150")
