"""RDNA gave many instructions new names. The families know each by the name that it has on CDNA."""

import functools
import re
from collections.abc import Callable

_SIZES = {"8": "byte", "16": "short", "32": "dword", **{str(32 * n): f"dwordx{n}" for n in (2, 3, 4, 8, 16)}}
_SIGNS = {"u": "u", "i": "s", "b": ""}
_SPACE = "(buffer|global|flat|scratch|s)"

# Every rule is applied, in this order.
_RULES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"_(num|nc)_": "_",  # gfx12's names for the minimum that ignores NaN, and for additions with no carry.
    # Scalar
    r"^s_(add|sub)_co_ci_": lambda m: {"add": "s_addc_", "sub": "s_subb_"}[m[1]],
    r"^s_(addk?|sub)_co_": r"s_\1_",
    r"^s_(and|or)_not([01])_": lambda m: f"s_{m[1]}n{int(m[2]) + 1}_",
    r"^s_ctz_": "s_ff1_",
    r"^s_clz_i32_u": "s_flbit_i32_b",
    r"^s_cls_": "s_flbit_",
    # Vector
    r"^v_cmpx_": "v_cmp_",
    r"^v_(add|sub|subrev)_co_ci_": lambda m: f"v_{m[1].replace('add', 'addc').replace('sub', 'subb')}_co_",
    r"^v_mad_co_": "v_mad_",
    r"^v_clz_i32_u32": "v_ffbh_u32",
    r"^v_cls_i32": "v_ffbh_i32",
    r"^v_ctz_i32_b32": "v_ffbl_b32",
    r"^v_cvt_floor_": "v_cvt_flr_",
    r"^v_cvt_nearest_": "v_cvt_rpi_",
    r"_cvt_pk_rtz_": "_cvt_pkrtz_",
    r"^v_mul_dx9_zero_": "v_mul_legacy_",
    r"^v_dot2acc_": "v_dot2c_",
    r"^v_s_": "v_",  # Transcendentals on scalar registers.
    # Memory
    r"^ds_load": "ds_read",
    r"^ds_storexchg": "ds_wrxchg",
    r"^ds_store": "ds_write",
    r"_2addr(_stride64)?": lambda m: "2st64" if m[1] else "2",
    rf"^{_SPACE}_(load|store)(_d16|_d16_hi)?_([uib])(\d+)$": (
        lambda m: f"{m[1]}_{m[2]}_{_SIGNS[m[4]]}{_SIZES[m[5]]}{m[3] or ''}"
    ),
    r"_atomic_(min|max)_([ui]\d+)$": lambda m: f"_atomic_{_SIGNS[m[2][0]]}{m[1]}_{m[2]}",
    r"(_atomic_[a-z]+)_[uib](32|64)$": lambda m: m[1] + ("_x2" if m[2] == "64" else ""),
}


@functools.cache
def cdna_opcode(opcode: str) -> str:
    """An instruction that CDNA lacks is named as CDNA would have named it."""
    for pattern, replacement in _RULES.items():
        opcode = re.sub(pattern, replacement, opcode)
    return opcode
