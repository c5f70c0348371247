"""Flushing f32 subnormals, which a kernel may turn on and off."""

import numpy as np
import pytest
from emulator.toolchain import check, compile_ir, run

from ck_mlir import EmulatorFault, emulator

FLUSH, KEEP = (f"s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), {bits}" for bits in (0, 3))
TINY = 2.0**-130


@pytest.mark.parametrize(
    ("chip", "code", "expected"),
    [
        ("gfx942", "v_mul_f32 v0, 2.0, v1", 2 * TINY),
        ("gfx942", f"{FLUSH}; v_mul_f32 v0, 0x7e000000, v1", 0.0),  # a source, of a normal result
        ("gfx942", f"{FLUSH}; v_mul_f32 v0, -0.5, v2", -0.0),  # a result
        ("gfx942", f"{FLUSH}; v_pk_add_f32 v[0:1], v[4:5], v[4:5]", 0.0),
        ("gfx942", f"{FLUSH}; v_cmp_eq_f32 vcc, 0, v1; v_cndmask_b32 v0, v2, v1, vcc", TINY),
        ("gfx942", f"{FLUSH}; {KEEP}; v_mul_f32 v0, 2.0, v1", 2 * TINY),
        ("gfx1201", "s_denorm_mode 12; v_mul_f32 v0, 2.0, v1", 0.0),
        ("gfx1201", "s_denorm_mode 12; s_mul_f32 s8, 0x10, 2.0; v_mov_b32 v0, s8", 0.0),
        ("gfx1201", "s_denorm_mode 12; s_round_mode 0; s_denorm_mode 15; v_mul_f32 v0, 2.0, v1", 2 * TINY),
    ],
)
def test_the_mode_decides_what_becomes_of_subnormals(chip: str, code: str, expected: float) -> None:
    check(code, expected, chip, v1=TINY, v2=2.0**-126, v4=TINY)


def test_each_wave_has_its_own_mode() -> None:
    code = f"s_cmp_eq_u32 s20, 0; s_cbranch_scc1 both; {FLUSH}; both: v_add_f32 v0, v1, v1"
    assert run(code, groups=2, v1=TINY).v[0].view(np.float32)[[0, 64]].tolist() == [2 * TINY, 0]


@pytest.mark.parametrize(("attribute", "expected"), [("ieee", 2 * TINY), ("preserve-sign", 0)])
def test_a_kernel_starts_in_its_descriptors_mode(attribute: str, expected: float) -> None:
    hsaco = compile_ir(
        f"""define amdgpu_kernel void @k(ptr addrspace(1) %p) "denormal-fp-math-f32"="{attribute}" {{
          %x = load float, ptr addrspace(1) %p
          %y = fadd float %x, %x
          store float %y, ptr addrspace(1) %p
          ret void
        }}""",
        "gfx942",
    )
    x = np.float32([TINY])
    emulator.launch(hsaco, [x], block=(1,))
    assert x[0] == expected


@pytest.mark.parametrize(
    "field", ["MODE, 0, 2), 3", "MODE, 6, 2), 0", "MODE, 4, 1), 0", "MODE, 23, 1), 1", "STATUS), 0"]
)
def test_other_modes_are_refused(field: str) -> None:
    with pytest.raises(EmulatorFault, match=r"unknown (float mode|hardware register)"):
        run(f"s_setreg_imm32_b32 hwreg(HW_REG_{field}")
