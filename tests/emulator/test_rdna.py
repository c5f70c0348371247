"""What gfx1100 and gfx1201 do differently. test_compiled.py also runs LLVM's own code on them."""

import numpy as np
import pytest
from emulator.toolchain import assemble, check, compile_ir, run

from ck_mlir import emulator
from ck_mlir.errors import EmulatorFault

LANE = np.arange(32, dtype=np.uint32)
CHIPS = ("gfx1100", "gfx1201")
BYTES = np.arange(0x80, 0x100, dtype=np.uint8)
ODD_LANES = "s_mov_b32 exec_lo, 0xAAAAAAAA"


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        # Both halves of VOPD read before either writes.
        ("v_dual_mov_b32 v0, v1 :: v_dual_mov_b32 v1, v0", [[0x33334444, 0x11112222]]),
        ("s_mov_b32 vcc_lo, 6; v_dual_cndmask_b32 v0, 0, v2 :: v_dual_mov_b32 v1, 0", LANE * (LANE < 3)),
        # A 16-bit result keeps the other half, and op_sel only repeats what a name says.
        ("v_add_nc_u16 v0.h, v1.h, v1.l", 0x77772222),
        ("s_mov_b32 s8, 0x50006; v_add_nc_u16 v0.l, s8, v1.h op_sel:[1,1,0]", 0x11113338),
        ("v_mov_b16 v0.l, v1.h", 0x11113333),
        ("v_swap_b16 v0.l, v1.h", [[0x11113333, 0x22224444]]),
        # A mask is one register, so its neighbour is free.
        ("s_mov_b32 vcc_hi, 7; v_cmp_gt_u32 vcc_lo, 0, v2; s_cbranch_vccnz out; v_mov_b32 v0, vcc_hi; out:", 7),
        ("v_cmpx_gt_u32 3, v2; v_mov_b32 v0, exec_lo", np.uint32(np.where(LANE < 3, 7, 0x11112222))),
        (
            "s_and_saveexec_b32 s8, 3; s_and_not1_saveexec_b32 s9, s8; v_mov_b32 v0, s9",
            np.uint32(np.where(LANE < 2, 0x11112222, 3)),
        ),
        ("s_mov_b32 s8, 1; v_add_co_ci_u32 v0, null, null, v2, s8", LANE + (LANE == 0)),
        ("v_mbcnt_lo_u32_b32 v0, -1, 0; v_mbcnt_hi_u32_b32 v0, -1, v0", LANE),
        ("v_minmax_u32 v0, v2, 20, 5", LANE.clip(5, 20)),
        ("s_mov_b32 m0, 2; v_movrels_b32 v0, v0", LANE),
        # Between lanes.
        ("s_mov_b32 s8, 0x67452301; v_permlanex16_b32 v0, v2, s8, 0xefcdab89", LANE ^ 17),
        ("v_permlane16_b32 v0, v2, 0, 0", LANE & 16),
        (f"{ODD_LANES}; v_permlanex16_b32 v0, v2, 0, 0", 0x11112222),
        (f"v_mov_b32 v0, 0; {ODD_LANES}; v_permlanex16_b32 v0, v2, 0, 0 op_sel:[1,0]", (~LANE & 16) * (LANE & 1)),
        ("v_mov_b32 v0, v2 row_xmask:5", LANE ^ 5),
        ("v_add_nc_u32 v0, v2, v2 row_share:3", (LANE & 16) + 3 + LANE),
        ("v_mov_b32 v0, v2 dpp8:[7,6,5,4,3,2,1,0]", LANE ^ 7),
        ("v_cmp_lt_u32 vcc_lo, v2, v2 quad_perm:[1,0,3,2] bound_ctrl:1; v_mov_b32 v0, vcc_lo", 0xAAAAAAAA),
        ("v_lshlrev_b32 v3, 2, v2; ds_bpermute_b32 v0, v3, v2 offset:4", (LANE + 1) % 32),
        # Memory, under its new names.
        ("buffer_load_i8 v0, off, s[16:19], null offset:2", 0xFFFFFF82),
        ("buffer_load_b96 v[0:2], off, s[16:19], null offset:120", [[0xFBFAF9F8, 0xFFFEFDFC, 0]]),
        ("global_load_d16_hi_u8 v0, v3, s[16:17] offset:1", 0x00812222),
        ("scratch_store_b32 off, v2, off offset:8; scratch_load_b32 v0, v3, off offset:8", LANE),
        (
            "ds_store_2addr_stride64_b32 v3, v0, v1 offset1:1; ds_load_2addr_b32 v[0:1], v3 offset0:64",
            [[0x33334444, 0x11112222]],
        ),
        ("ds_store_b32 v3, v0; ds_cmpstore_b32 v3, v1, v0; ds_load_b32 v0, v3", 0x33334444),
    ],
)
def test_instruction(code: str, expected: object, chip: str) -> None:
    check(code, expected, chip, memory=BYTES.copy(), v0=0x11112222, v1=0x33334444, v2=LANE)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("s_mov_b32 s8, 2.0; s_fmac_f32 s8, 4.0, 0x3fc00000", 8.0),
        ("s_cvt_f32_i32 s8, -3; v_s_rcp_f32 s8, |s8|", 1 / 3),
        ("s_cvt_pk_rtz_f16_f32 s8, 1.0, 0x40003fff; s_cvt_hi_f32_f16 s8, s8", 2 + 2.0**-9),
        ("s_cmp_nlt_f32 0x7fc00000, 1.0; s_cselect_b32 s8, 5, 6", 5),
        ("s_maximum_f32 s8, 0x7fc00000, 1.0; s_max_num_f32 s8, s8, 0.5", 0.5),
        ("s_mov_b64 s[8:9], -1; s_add_nc_u64 s[8:9], s[8:9], 4; s_add_co_i32 s8, s8, s9", 3),
        ("s_load_i16 s8, s[16:17], 2; s_wait_kmcnt 0", 0xFFFF8382),
        ("v_mov_b32 v1, 0x403800; v_cvt_f32_fp8 v1, v1 byte_sel:2; v_readfirstlane_b32 s8, v1", 2.0),
        ("v_mov_b32 v1, 0x403800; v_cvt_pk_f32_fp8 v[2:3], v1.h; v_readfirstlane_b32 s8, v2", 2.0),
        ("v_cvt_pk_fp8_f32 v1.h, 1.0, 2.0; v_readfirstlane_b32 s8, v1", 0x40380000),
    ],
)
def test_gfx12_instruction(code: str, expected: object) -> None:
    check(f"{code}; v_mov_b32 v0, s8", expected, "gfx1201", memory=BYTES.copy())


@pytest.mark.parametrize(("chip", "returns"), [("gfx1100", "glc"), ("gfx1201", "th:TH_ATOMIC_RETURN scope:SCOPE_DEV")])
def test_atomics(chip: str, returns: str) -> None:
    memory = np.int32([0, 0, 0])
    code = f"""global_atomic_add_u32 v0, v4, v1, s[16:17] {returns}; global_atomic_min_i32 v4, v2, s[16:17] offset:4
        buffer_atomic_add_f32 v3, off, s[16:19], null offset:8"""
    check(code, LANE, chip, memory=memory, v1=1, v2=-LANE, v3=0.5)
    assert [*memory[:2], memory.view(np.float32)[2]] == [32, -31, 16]


LOAD, STORE, USE = "global_load_b32 v0, v1, s[16:17]", "global_store_b32 v1, v1, s[16:17]", "v_mov_b32 v2, v0"
OWN_SLOT = "v_lshlrev_b32 v1, 2, v40; v_xor_b32 v2, 0x80, v1"  # v2 is the other wave's slot.
WRITE, READ = f"{OWN_SLOT}; ds_store_b32 v1, v0", "ds_load_b32 v3, v2"
SIGNAL, WAIT, LDS_DONE = "s_barrier_signal -1", "s_barrier_wait -1", "s_wait_dscnt 0"

# A chip, a snippet with a hole, what the hole holds when wrong and when right, and the complaint.
MISTAKES = {
    "stores do not count in vmcnt": (
        "gfx1100",
        f"{LOAD}; {{}}; s_waitcnt vmcnt(1); {USE}",
        STORE,
        LOAD.replace("v0", "v3"),
        "vmcnt: v0",
    ),
    "nor in loadcnt": (
        "gfx1201",
        f"{LOAD}; {STORE}; s_wait_{{}}; {USE}",
        "loadcnt 1",
        "loadcnt 0",
        "s_wait_loadcnt: v0",
    ),
    "two counters at once": ("gfx1201", f"{LOAD}; s_wait_loadcnt_dscnt {{}}; {USE}", "0x100", "0x1", "loadcnt: v0"),
    "LDS has its own": ("gfx1201", f"ds_load_b32 v0, v1; s_wait_{{}}cnt 0; {USE}", "km", "ds", "s_wait_dscnt: v0"),
    "scalar loads too": (
        "gfx1201",
        "s_load_b32 s8, s[16:17], 0; s_wait_{}cnt 0; v_mov_b32 v0, s8",
        "ds",
        "km",
        "kmcnt: s8",
    ),
    "loads overtake": ("gfx1201", f"{LOAD}; {{}}; {LOAD}", "s_nop 0", "s_wait_loadcnt 0", "loadcnt: v0"),
    "half a register": ("gfx1201", "ds_load_u16_d16_hi v0, v1; v_mov_b16 v2.l, v0.{}", "h", "l", "dscnt: v0"),
    "either half of VOPD": (
        "gfx1100",
        f"{LOAD}; v_dual_mov_b32 v2, v1 :: v_dual_mov_b32 v3, {{}}",
        "v0",
        "v4",
        "vmcnt: v0",
    ),
    "no barrier": ("gfx1100", f"{WRITE}; s_waitcnt lgkmcnt(0); {{}}; {READ}", "s_nop 0", "s_barrier", "LDS race"),
    "write done after the signal": (
        "gfx1201",
        f"{WRITE}; {{}}; {WAIT}; {READ}",
        f"{SIGNAL}; {LDS_DONE}",
        f"{LDS_DONE}; {SIGNAL}",
        "LDS race",
    ),
    "write issued after the signal": (
        "gfx1201",
        f"{{}}; {WAIT}; {READ}",
        f"{SIGNAL}; {WRITE}; {LDS_DONE}",
        f"{WRITE}; {LDS_DONE}; {SIGNAL}",
        "LDS race",
    ),
    "read before the wait": (
        "gfx1201",
        f"{WRITE}; {LDS_DONE}; {SIGNAL}; {{}}",
        f"{READ}; {WAIT}",
        f"{WAIT}; {READ}",
        "LDS race",
    ),
    "wait with no signal": ("gfx1201", f"{{}}; {WAIT}", "s_nop 0", SIGNAL, "has not signalled"),
    "two signals": ("gfx1201", f"{SIGNAL}; {{}}; {SIGNAL}; {WAIT}", "s_nop 0", WAIT, "twice"),
    "CDNA's descriptor": (
        "gfx1100",
        "s_mov_b32 s19, {}; buffer_load_b32 v0, off, s[16:19], 0",
        "0x27000",
        "0x31027000",
        "OOB_SELECT",
    ),
    "global overrun": ("gfx1201", f"{LOAD} offset:{{}}", "253", "252", "outside every allocation"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake(mistake: str) -> None:
    chip, code, wrong, right, complaint = MISTAKES[mistake]
    memory = np.zeros(192, np.uint32)[64:128]
    run(code.format(right), chip, memory=memory, waves=2, groups=2)
    with pytest.raises(EmulatorFault, match=complaint):
        run(code.format(wrong), chip, memory=memory, waves=2, groups=2)


def test_gfx12_has_the_wave_id_in_ttmp8() -> None:
    result = run("s_bfe_u32 s8, ttmp8, 0x50019; v_mov_b32 v0, s8", "gfx1201", waves=3, groups=2)
    assert result.v[0, ::32].tolist() == [0, 1, 2] * 2


def test_an_unused_source_field_may_hold_the_constant_zero() -> None:
    (first, *_) = emulator.disassemble(assemble(".long 0xd4490000, 0x02020501", "gfx1100"))["test"]
    assert first.text == "v_cmp_lt_u32_e64 s0, v1, v2"


def test_wave64_is_refused() -> None:
    hsaco = compile_ir('define amdgpu_kernel void @k() "target-features"="+wavefrontsize64" { ret void }', "gfx1100")
    with pytest.raises(EmulatorFault, match="only wave32"):
        emulator.launch(hsaco, [])
