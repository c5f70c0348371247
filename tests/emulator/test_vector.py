"""Vector arithmetic and its encodings. Expected values are worked from AMD's instruction set guides."""

# ruff: noqa: C408 (the tables read better with register names as keywords)

from fractions import Fraction

import numpy as np
import pytest
from emulator.toolchain import LANE, check, run
from numpy import float16, float64, inf, nan, uint64

INTEGER = [
    ("v_subrev_u32 v0, 1, v1", dict(v1=5), 4),
    ("v_add_u32 v0, v1, 9 clamp", dict(v1=-3), 0xFFFFFFFF),
    ("v_sub_u32 v0, v1, 9 clamp", dict(v1=3), 0),
    ("v_sub_i32 v0, v1, 9 clamp", dict(v1=-(2**31)), 0x80000000),
    (
        "v_add_co_u32 v0, vcc, -1, v2; v_addc_co_u32 v1, vcc, 0, v3, vcc",
        dict(v2=2, v3=7),
        uint64(8 << 32 | 1),
    ),
    (
        "v_sub_co_u32 v0, s[8:9], 1, v2; v_subb_co_u32 v1, vcc, v3, 0, s[8:9]",
        dict(v2=2, v3=7),
        uint64((7 << 32) - 1),
    ),
    ("v_mul_i32_i24 v0, v1, v2", dict(v1=0x55FFFFFE, v2=3), -6),
    ("v_mad_u32_u24 v0, v1, 2, 1", dict(v1=0x55800000), 0x1000001),
    ("v_mul_hi_i32 v0, v1, v1", dict(v1=-(2**20)), 256),
    ("v_mad_u64_u32 v[0:1], vcc, v2, v2, -1", dict(v2=-1), uint64((2**32 - 1) ** 2 - 1)),
    ("v_mad_i64_i32 v[0:1], vcc, v2, 3, 1", dict(v2=-2), np.int64(-5)),
    ("v_lshl_add_u64 v[0:1], v[2:3], 2, 1", dict(v2=uint64(2**31)), uint64(2**33 + 1)),
    ("v_ashrrev_i64 v[0:1], 33, v[2:3]", dict(v2=np.int64(-(2**40))), np.int64(-128)),
    ("v_lshlrev_b32 v0, 33, v1", dict(v1=3), 6),
    ("v_bfe_i32 v0, v1, 4, 8", dict(v1=0xABCD), -0x44),
    ("v_bfe_u32 v0, v1, 28, 8", dict(v1=0xABCD0000), 0xA),
    ("v_bfi_b32 v0, v1, v2, v3", dict(v1=0xFF00, v2=0x1234, v3=0xABCD), 0x12CD),
    ("v_alignbit_b32 v0, v1, v2, 8", dict(v1=0x11223344, v2=0x55667788), 0x44556677),
    ("v_perm_b32 v0, v1, v2, v3", dict(v1=0x11223344, v2=0x55667788, v3=0x05040100), 0x33447788),
    ("v_perm_b32 v0, v1, v2, v3", dict(v1=0x11228344, v2=0x55667788, v3=0x0D0C0A03), 0xFF00FF55),
    ("v_bitop3_b32 v0, v1, v2, v3 bitop3:0x6c", dict(v1=0xF0, v2=0xCC, v3=0xAA), 0x6C),
    ("v_med3_i32 v0, v1, -4, 7", dict(v1=-9), -4),
    ("v_sad_u16 v0, v1, v2, 1", dict(v1=0x00010009, v2=0x00050002), 12),
    ("v_ffbh_u32 v0, v1", dict(v1=0x10000), 15),
    ("v_add_u16 v0, v1, v1", dict(v0=-1, v1=0x12348001), 2),
    ("v_ashrrev_i16 v0, 1, v1", dict(v1=0x8000), 0xC000),
    ("v_mad_u16 v0, v1, 2, 1 op_sel:[1,0,0,1]", dict(v0=0xAAAABBBB, v1=0x00030009), 0x0007BBBB),
    ("v_pk_sub_i16 v0, v1, v2 clamp", dict(v1=0x80000005, v2=0x00010007), 0x8000FFFE),
    ("v_pk_lshlrev_b16 v0, 4, v1 op_sel_hi:[0,1]", dict(v1=0xF0010002), 0x00100020),
    ("v_dot4_i32_i8 v0, v1, v2, 1", dict(v1=0xFF020304, v2=0x01010102), 13),
]

SDWA = [
    ("v_mov_b32_sdwa v0, sext(v1) src0_sel:BYTE_2", dict(v1=0x00800000), -128),
    ("v_or_b32_sdwa v0, v1, v2 src0_sel:WORD_1 src1_sel:BYTE_1", dict(v1=0x12000000, v2=0x3400), 0x1234),
    ("v_mov_b32_sdwa v0, v1 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE", dict(v0=-1, v1=0x1234), 0xFFFF34FF),
    ("v_mov_b32_sdwa v0, v1 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT", dict(v0=1, v1=0x84), 0xFFFF8400),
    ("v_cvt_f16_f32_sdwa v0, v1 dst_sel:WORD_1 dst_unused:UNUSED_PAD", dict(v0=-1, v1=1.0), 0x3C000000),
    ("v_cvt_f32_f16_sdwa v0, -|v1| src0_sel:WORD_1", dict(v1=0x40000000), -2.0),
]

FLOAT = [
    ("v_add_f32 v0, -|v1|, 0.5", dict(v1=-2.0), -1.5),
    (
        "v_mul_f32 v0, v1, 4.0 clamp",
        dict(v1=np.float32([0.125, 3, -1, nan] * 16)),
        np.float32([0.5, 1, 0, 0] * 16),
    ),
    ("v_fmac_f32 v0, v1, v1", dict(v0=-1.0, v1=1 + 2.0**-12), 2.0**-11 + 2.0**-24),
    # The product lies halfway between two results, and the addend is too small to show in f64.
    ("v_fma_f32 v0, v1, v1, v2", dict(v1=1 + 2.0**-12, v2=2.0**-60), 1 + 2.0**-11 + 2.0**-23),
    ("v_fmamk_f32 v0, v1, 0x40400000, v2", dict(v1=2.0, v2=1.0), 7.0),
    ("v_add_f64 v[0:1], v[2:3], -4.0", dict(v2=float64(0.1)), float64(0.1 - 4)),
    ("v_fmac_f64 v[0:1], 0x40240000, v[2:3]", dict(v2=float64(2)), float64(20)),
    ("v_max_f32 v0, v1, v2", dict(v1=nan, v2=-1.0), -1.0),
    ("v_min_f32 v0, v1, v2", dict(v1=0.0, v2=-0.0), -0.0),
    ("v_maximum3_f32 v0, v1, 1.0, 2.0", dict(v1=nan), nan),
    ("v_med3_f32 v0, v1, 1.0, 2.0", dict(v1=nan), 1.0),
    ("v_rndne_f32 v0, v1", dict(v1=2.5), 2.0),
    ("v_exp_f32 v0, v1", dict(v1=-130.0), 0.0),
    ("v_log_f32 v0, v1", dict(v1=8.0), 3.0),
    ("v_sin_f32 v0, v1", dict(v1=1.25), 1.0),
    ("v_trig_preop_f64 v[0:1], 1.0, 0", {}, float64(float.fromhex("0x1.45f306dc9c882p-1"))),
    ("v_trig_preop_f64 v[0:1], 1.0, 1", {}, float64(float.fromhex("0x1.4a7f09d5f47d4p-54"))),
    ("v_ldexp_f32 v0, v1, -2", dict(v1=3.0), 0.75),
    ("v_frexp_exp_i32_f32 v0, v1", dict(v1=8.0), 4),
    ("v_add_f16 v0, 1.0, v1", dict(v0=-1, v1=float16(2)), float16(3)),
    ("v_fma_f16 v0, v1, v1, 1.0", dict(v0=0xAAAA0000, v1=float16(2)), 0xAAAA4500),
    ("v_pk_add_f16 v0, v1, 1.0 op_sel:[1,0] op_sel_hi:[0,0] neg_hi:[1,0]", dict(v1=0x44004000), 0xBC004500),
    (
        "v_pk_mul_f32 v[0:1], v[0:1], v[2:3] op_sel_hi:[0,1]",
        dict(v0=2.0, v2=3.0, v3=5.0),
        np.float32([[6, 10]]),
    ),
    ("v_pk_add_f32 v[0:1], v[0:1], 1.0 op_sel_hi:[1,0]", dict(v0=2.0, v1=3.0), np.float32([[3, 4]])),
    ("v_pk_mov_b32 v[0:1], v[0:1], v[0:1] op_sel:[1,0]", dict(v0=1, v1=2), [[2, 1]]),
    ("v_fma_mix_f32 v0, -v1, v2, v1 op_sel:[1,0,0] op_sel_hi:[1,0,1]", dict(v1=0x44004000, v2=3.0), -10.0),
    ("v_fma_mixhi_f16 v0, v1, v1, 0", dict(v0=0x1234, v1=2.0), 0x44001234),
    ("v_dot2_f32_f16 v0, v1, v1, 1.0", dict(v1=0x44004000), 21.0),
]

CONVERSIONS = [
    (
        "v_cvt_i32_f32 v0, v1",
        dict(v1=np.float32([-2.9, 1e20, nan, -inf] * 16)),
        [-2, 2**31 - 1, 0, -(2**31)] * 16,
    ),
    ("v_cvt_u32_f32 v0, v1", dict(v1=-5.0), 0),
    ("v_cvt_f32_u32 v0, v1", dict(v1=-1), 2.0**32),
    ("v_cvt_f32_ubyte2 v0, v1", dict(v1=0x11FF2233), 255.0),
    ("v_cvt_f16_f32 v0, v1", dict(v1=65520.0), 0x7C00),
    ("v_cvt_pkrtz_f16_f32 v0, v1, v2", dict(v1=65520.0, v2=-1.0009), 0xBC007BFF),
    ("v_cvt_pk_f16_f32 v0, v1, v2", dict(v1=1.0, v2=-1.0009), 0xBC013C00),
    ("v_cvt_pk_bf16_f32 v0, v1, v2", dict(v1=0x3F808000, v2=0x3F818000), 0x3F823F80),
    ("v_cvt_f32_bf16_sdwa v0, v1 src0_sel:WORD_1", dict(v1=0x40400000), 3.0),
    ("v_cvt_scalef32_pk_f32_fp8 v[0:1], v2, 4.0 op_sel:[1,0,0]", dict(v2=0x40380000), np.float32([[4, 8]])),
    ("v_cvt_scalef32_f32_bf8 v0, v2, 1.0 op_sel:[0,1,0]", dict(v2=0x003C0000), 1.0),
    ("v_cvt_scalef32_pk_f16_fp8 v0, v2, 1.0", dict(v2=0x4038), 0x40003C00),
    ("v_cvt_scalef32_pk_fp8_f32 v0, v1, v2, 2.0 op_sel:[0,0,0,1]", dict(v0=7, v1=2.0, v2=4.0), 0x40380007),
    ("v_cvt_scalef32_pk_fp8_f16 v0, v1, 1.0", dict(v0=0x70000, v1=0x40003C00), 0x74038),
]


@pytest.mark.parametrize(
    ("code", "inputs", "expected"),
    INTEGER + SDWA + FLOAT + CONVERSIONS,
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_instruction(code: str, inputs: dict, expected: object) -> None:
    check(code, expected, **inputs)


@pytest.mark.parametrize(("chip", "one", "minus_two"), [("gfx942", 0x40, 0xC8), ("gfx950", 0x38, 0xC0)])
def test_fp8_is_fnuz_on_gfx942_and_ocp_on_gfx950(chip: str, one: int, minus_two: int) -> None:
    both = minus_two << 24 | one << 16
    check("v_cvt_pk_fp8_f32 v0, 1.0, -2.0 op_sel:[0,0,1]", both | 5, chip, v0=5)
    check("v_cvt_f32_fp8_sdwa v0, v1 src0_sel:BYTE_3", -2.0, chip, v1=both)
    check("v_cvt_pk_f32_fp8_sdwa v[0:1], v1 src0_sel:WORD_1", np.float32([[1, -2]]), chip, v1=both)


@pytest.mark.parametrize(
    ("comparison", "holds"),
    [
        ("v_cmp_lt_f32 vcc, 0, v1", "00001100"),
        ("v_cmp_nge_f32 vcc, v1, 0", "11000010"),
        ("v_cmp_lg_f32 vcc, 0, v1", "11001100"),
        ("v_cmp_neq_f32 vcc, 0, v1", "11001110"),
        ("v_cmp_u_f32 vcc, v1, v1", "00000010"),
        ("v_cmp_gt_i32 vcc, 0, v1", "11100000"),
        ("v_cmp_class_f32 vcc, v1, 6", "10000010"),
        ("s_movk_i32 s8, 0x1a0; v_cmp_class_f32 vcc, v1, s8", "00101100"),
    ],
)
def test_comparison(comparison: str, holds: str) -> None:
    values = np.float32([-inf, -1, -0.0, 0, 1e-40, 1, nan, 0] * 8)
    check(f"{comparison}; v_cndmask_b32 v0, 0, 1, vcc", [int(bit) for bit in holds * 8], v1=values)


def test_disabled_lanes_keep_their_registers_and_compare_false() -> None:
    code = """s_mov_b64 exec, 5; v_mov_b32 v1, 1; v_cmp_eq_u32 vcc, v0, v0
        s_mov_b64 exec, -1; v_add_u32 v0, vcc_lo, v1"""
    check(code, [6, 5, 6] + [5] * 61)


def test_f64_fma_rounds_once() -> None:
    a, b = np.random.default_rng(0).standard_normal((2, 64))
    c = -a * b * np.where(LANE % 2, 1, 0.37)  # Half of them cancel all but the product's rounding error.
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)]
    check("v_fma_f64 v[0:1], v[2:3], v[4:5], v[6:7]", np.array(exact), v2=a, v4=b, v6=c)


@pytest.mark.parametrize(
    ("code", "source"),
    [
        ("v_mov_b32_dpp v0, v40 quad_perm:[1,0,3,2]", lambda i: i ^ 1),
        ("v_mov_b32_dpp v0, v40 row_shr:3", lambda i: i - 3 if i % 16 >= 3 else 99),
        ("v_mov_b32_dpp v0, v40 row_shl:1 bound_ctrl:1", lambda i: i + 1 if i % 16 < 15 else 0),
        (
            "v_mov_b32_dpp v0, v40 row_ror:1 bank_mask:1",
            lambda i: 99 if i % 16 > 3 else i - 1 if i % 16 else i + 15,
        ),
        ("v_mov_b32_dpp v0, v40 row_half_mirror", lambda i: i // 8 * 8 + 7 - i % 8),
        ("v_mov_b32_dpp v0, v40 row_bcast:15 row_mask:0xa", lambda i: [99, 15, 99, 47][i // 16]),
        ("v_mov_b32_dpp v0, v40 row_bcast:31 row_mask:0xc", lambda i: 31 if i >= 32 else 99),
        ("v_mov_b32_dpp v0, v40 wave_shr:1", lambda i: i - 1 if i else 99),
        ("v_sub_u32_dpp v0, v40, v0 row_mirror", lambda i: i // 16 * 16 + 15 - i % 16 - 99),
        ("v_readlane_b32 s8, v40, 37; v_writelane_b32 v0, s8, 2", lambda i: 37 if i == 2 else 99),
        (
            "s_mov_b64 exec, 24; v_readfirstlane_b32 s8, v40; s_mov_b64 exec, -1; v_mov_b32 v0, s8",
            lambda i: 3,
        ),
        ("v_mbcnt_lo_u32_b32 v0, -1, 0; v_mbcnt_hi_u32_b32 v0, -1, v0", lambda i: i),
        ("v_permlane32_swap_b32 v0, v40", lambda i: i - 32 if i >= 32 else 99),
        ("v_permlane16_swap_b32 v40, v0", lambda i: 99 if i & 16 else i + 16),
        ("v_swap_b32 v40, v0", lambda i: i),
        ("v_accvgpr_write_b32 a7, v40; v_accvgpr_mov_b32 a0, a7; v_accvgpr_read_b32 v0, a0", lambda i: i),
        ("v_lshlrev_b32 v1, 2, v40; ds_bpermute_b32 v0, v1, v40 offset:20", lambda i: (i + 5) % 64),
        ("v_lshlrev_b32 v1, 2, v40; ds_permute_b32 v0, v1, v40 offset:20", lambda i: (i - 5) % 64),
        ("ds_swizzle_b32 v0, v40 offset:swizzle(SWAP,16)", lambda i: i ^ 16),
        ("ds_swizzle_b32 v0, v40 offset:swizzle(BROADCAST,8,3)", lambda i: i // 8 * 8 + 3),
        ('ds_swizzle_b32 v0, v40 offset:swizzle(BITMASK_PERM,"01pip")', lambda i: i & 0b100111 ^ 0b1010),
        ("s_set_gpr_idx_on 39, gpr_idx(SRC0); v_mov_b32 v0, v1; s_set_gpr_idx_off", lambda i: i),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_cross_lane(code: str, source) -> None:
    check(code, [source(lane) for lane in range(64)], v0=99)


def test_mad_rounds_twice() -> None:
    result = run("v_mad_f32 v0, v1, v1, -1.0", "gfx90a", v1=1 + 2.0**-12)
    assert result.v[0, 0].view(np.float32) == 2.0**-11
