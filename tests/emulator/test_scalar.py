"""The scalar ALU and control flow. Expected values are worked from AMD's instruction set guides."""

import numpy as np
import pytest
from emulator.toolchain import LANE, check, run


@pytest.mark.parametrize(
    ("code", "value", "scc"),
    [
        ("s_add_u32 s8, -1, 2", 1, 1),
        ("s_add_i32 s8, -1, 2", 1, 0),
        ("s_add_i32 s8, 0x7fffffff, 1", 0x80000000, 1),
        ("s_sub_u32 s8, 1, 2", 0xFFFFFFFF, 1),
        ("s_add_u32 s8, -1, 1; s_addc_u32 s8, 5, 6", 12, 0),
        ("s_sub_u32 s8, 0, 1; s_subb_u32 s8, 5, 5", 0xFFFFFFFF, 1),
        ("s_movk_i32 s8, 0x8000; s_addk_i32 s8, 0xffff", 0xFFFF7FFF, 0),
        ("s_movk_i32 s8, 7; s_mulk_i32 s8, 0xfffe", 0xFFFFFFF2, 0),
        ("s_mul_hi_u32 s8, -1, -1", 0xFFFFFFFE, 0),
        ("s_mul_hi_i32 s8, -2, 0x7fffffff", 0xFFFFFFFF, 0),
        ("s_lshl3_add_u32 s8, 0x20000001, 2", 10, 1),
        ("s_min_i32 s8, -3, 2", 0xFFFFFFFD, 1),
        ("s_min_u32 s8, -3, 2", 2, 0),
        ("s_abs_i32 s8, -9", 9, 1),
        ("s_ashr_i32 s8, -16, 34", 0xFFFFFFFC, 1),
        ("s_lshl_b64 s[8:9], 3, 31", 0x1_8000_0000, 1),
        ("s_ashr_i64 s[8:9], -16, 2", 2**64 - 4, 1),
        ("s_mov_b64 s[8:9], 0x80000000", 0x80000000, 0),
        ("s_mov_b64 s[8:9], 1.0", 0x3FF0 << 48, 0),
        ("s_mov_b32 s8, 0xabcd; s_bfe_u32 s8, s8, 0x80004", 0xBC, 1),
        ("s_mov_b32 s8, 0xabcd; s_bfe_i32 s8, s8, 0x80004", 0xFFFFFFBC, 1),
        ("s_mov_b32 s8, 0x80000000; s_bfe_i64 s[8:9], s[8:9], 0x200000", 0xFFFFFFFF_80000000, 1),
        ("s_bfm_b64 s[8:9], 4, 30", 0x3_C000_0000, 0),
        ("s_andn2_b32 s8, 15, 5", 10, 1),
        ("s_xnor_b64 s[8:9], -1, 0", 0, 0),
        ("s_brev_b32 s8, 6", 0x60000000, 0),
        ("s_bitset1_b32 s8, 31", 0x80000000, 0),
        ("s_bcnt1_i32_b64 s8, -2", 63, 1),
        ("s_ff1_i32_b32 s8, 40", 3, 0),
        ("s_ff1_i32_b64 s8, 0", 0xFFFFFFFF, 0),
        ("s_flbit_i32_b64 s8, 1", 63, 0),
        ("s_flbit_i32 s8, -16", 28, 0),
        ("s_sext_i32_i8 s8, 0x180", 0xFFFFFF80, 0),
        ("s_pack_lh_b32_b16 s8, 7, 0x12345678", 0x12340007, 0),
        ("s_cmp_lt_i32 -1, 0; s_cselect_b32 s8, 3, 4", 3, 1),
        ("s_cmp_lt_u32 -1, 0; s_cselect_b32 s8, 3, 4", 4, 0),
        ("s_cmpk_gt_i32 s8, 0x8000; s_cmov_b32 s8, 5", 5, 1),
        ("s_cmpk_gt_u32 s8, 0x8000; s_cmov_b32 s8, 5", 0, 0),
        ("s_mov_b32 s14, 7; s_mov_b32 m0, 2; s_movrels_b32 s8, s12", 7, 0),
        ("s_mov_b32 m0, 1; s_movreld_b32 s8, 5", 5 << 32, 0),
        ("s_bitcmp1_b32 4, 2", 0, 1),
        ("s_mov_b64 exec, 6; s_andn2_saveexec_b64 s[8:9], 15; s_lshl4_add_u32 s8, s8, exec_lo", 0x69, 0),
    ],
)
def test_result_and_scc(code: str, value: int, scc: int) -> None:
    v = run(
        f"""s_mov_b64 s[8:9], 0; s_cmp_eq_u32 0, 1; {code}; s_cselect_b32 s10, 1, 0
        s_mov_b64 exec, -1; v_mov_b32 v0, s8; v_mov_b32 v1, s9; v_mov_b32 v2, s10"""
    ).v[:, 0]
    assert (int(v[1]) << 32 | int(v[0]), v[2]) == (value, scc)


def test_lanes_leave_a_loop_one_by_one() -> None:
    check(
        """again: v_cmpx_lt_u32 vcc, v1, v40; v_add_u32 v0, v0, v1; v_add_u32 v1, 1, v1
        s_cbranch_execnz again""",
        [sum(range(lane)) for lane in LANE],
    )


def test_workgroups_take_their_own_paths_and_are_counted_apart() -> None:
    result = run(
        """s_mov_b32 s8, s20
        again: s_cmp_eq_u32 s8, 0; s_cbranch_scc1 done
        v_mfma_f32_16x16x4_f32 v[4:7], v1, v1, 0; v_add_u32 v0, 10, v0; s_barrier
        s_sub_u32 s8, s8, 1; s_branch again
        done:""",
        waves=2,
        groups=3,
    )
    np.testing.assert_array_equal(result.v[0], np.repeat([0, 10, 20], 128))
    assert result.report.mma_counts == (0, 2, 4)
    assert result.report.opcodes["s_barrier"] == 6


def test_long_branch() -> None:
    check(
        """s_getpc_b64 s[8:9]
        here: s_add_u32 s8, s8, there - here; s_addc_u32 s9, s9, 0; s_setpc_b64 s[8:9]
        v_add_u32 v0, 1, v0
        there: v_add_u32 v0, 2, v0""",
        2,
    )


def test_a_barrier_holds_a_wave_until_the_others_have_written() -> None:
    # The second wave writes at a higher pc than the first reads, so only the barrier orders them.
    result = run(
        """v_readfirstlane_b32 s8, v40; s_cmp_eq_u32 s8, 0; s_cbranch_scc0 writer
        s_barrier; ds_read_b32 v0, v1; s_branch done
        writer: ds_write_b32 v1, v2; s_waitcnt lgkmcnt(0); s_barrier
        done:""",
        waves=2,
        v2=77,
    )
    assert result.v[0, 0] == 77
