"""LLVM chooses the instructions and numpy knows the answer, so neither rests on our reading of the ISA."""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np
import pytest
from emulator.toolchain import UNLIKE_CHIPS, compile_ir

from ck_mlir import emulator

THREADS, WIDTH = 256, 4  # Each thread takes a short vector, which brings out packed and SDWA forms.
TYPES = {
    "half": np.float16,
    "bfloat": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
    **{f"i{bits}": np.dtype(f"i{bits // 8}").type for bits in (8, 16, 32, 64)},
}
FLOATS, INTEGERS = "half bfloat float double", "i8 i16 i32 i64"


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _saturating_add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    limits = np.iinfo(a.dtype)
    return np.clip(a.astype(object) + b.astype(object), limits.min, limits.max)


def _round_trip(dtype: type) -> Callable[..., np.ndarray]:
    return lambda a, b: a.astype(dtype)


def _nearest(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.rint(a)


# Element types; IR from %a and %b to %r, in which T is the vector type; numpy's answer; relative error.
CASES = [
    (FLOATS, "%r = fadd T %a, %b", np.add, 0),
    (FLOATS, "%n = fneg T %a; %r = fmul T %n, %b", lambda a, b: -a * b, 0),
    (FLOATS, "%r = fdiv T %a, %b", np.divide, 0),
    (FLOATS, "%r = call T @llvm.sqrt(T %a)", lambda a, b: np.sqrt(a), 0),
    (FLOATS, "%r = call T @llvm.maximum(T %a, T %b)", np.maximum, 0),
    (FLOATS, "%r = call T @llvm.minnum(T %a, T %b)", np.fmin, 0),
    (FLOATS, "%r = call T @llvm.copysign(T %a, T %b)", np.copysign, 0),
    (FLOATS, "%r = call T @llvm.roundeven(T %a)", _nearest, 0),
    (
        FLOATS,
        "%c = fcmp ult T %a, %b; %r = select <4 x i1> %c, T %a, T %b",
        lambda a, b: np.where(a >= b, b, a),
        0,
    ),
    ("half float", "%r = call T @llvm.exp(T %a)", lambda a, b: np.exp(a.astype(float)), 2),
    ("half float", "%r = call T @llvm.log(T %a)", lambda a, b: np.log(a.astype(float)), 2),
    (
        "float double",
        "%n = fptrunc T %a to <4 x half>; %r = fpext <4 x half> %n to T",
        _round_trip(np.float16),
        0,
    ),
    (
        "float",
        "%n = fptrunc T %a to <4 x bfloat>; %r = fpext <4 x bfloat> %n to T",
        _round_trip(TYPES["bfloat"]),
        0,
    ),
    (INTEGERS, "%m = mul T %a, %b; %r = sub T %m, %a", lambda a, b: a * b - a, 0),
    (
        INTEGERS,
        "%d = or T %b, splat (E 1); %r = udiv T %a, %d",
        lambda a, b: _unsigned(a) // _unsigned(b | 1),
        0,
    ),
    (INTEGERS, "%r = srem T %a, splat (E 7)", lambda a, b: np.fmod(a, 7), 0),
    (INTEGERS, "%n = and T %b, splat (E 7); %r = ashr T %a, %n", lambda a, b: a >> (b & 7), 0),
    (INTEGERS, "%r = call T @llvm.smin(T %a, T %b)", np.minimum, 0),
    (INTEGERS, "%r = call T @llvm.sadd.sat(T %a, T %b)", _saturating_add, 0),
    (INTEGERS, "%r = call T @llvm.ctpop(T %a)", lambda a, b: np.bitwise_count(_unsigned(a)), 0),
    ("i16 i32 i64", "%r = call T @llvm.bswap(T %a)", lambda a, b: a.byteswap(), 0),
    (
        INTEGERS,
        "%h = ashr T %a, splat (E 1); %f = sitofp T %h to <4 x float>; %r = fptosi <4 x float> %f to T",
        lambda a, b: (a >> 1).astype(np.float32),
        0,
    ),
]


def _kernel(name: str, element: str, body: str) -> str:
    vector = f"<{WIDTH} x {element}>"
    body = body.replace("T ", f"{vector} ").replace(" T", f" {vector}").replace("(E ", f"({element} ")
    parameters = ", ".join(f"ptr addrspace(1) %{x}s" for x in "abr")
    addresses = "\n".join(f"%{x}.at = getelementptr {vector}, ptr addrspace(1) %{x}s, i32 %i" for x in "abr")
    return f"""define amdgpu_kernel void @{name}({parameters}) {{
      %i = call i32 @llvm.amdgcn.workitem.id.x()
      {addresses}
      %a = load {vector}, ptr addrspace(1) %a.at
      %b = load {vector}, ptr addrspace(1) %b.at
      {body.replace(";", chr(10))}
      store {vector} %r, ptr addrspace(1) %r.at
      ret void
    }}"""


@functools.cache
def _module(chip: str) -> bytes:
    kernels = [_kernel(f"{t}_{n}", t, case[1]) for n, case in enumerate(CASES) for t in case[0].split()]
    return compile_ir("\n".join(kernels), chip)


def _inputs(dtype: type) -> np.ndarray:
    """Any bit pattern, and for floats also everyday values and every pair of special ones."""
    rng = np.random.default_rng(0)
    values = rng.integers(0, 256, (2, THREADS * WIDTH * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    if not np.issubdtype(dtype, np.integer):
        info = ml_dtypes.finfo(dtype)
        special = np.array(
            [0, -0.0, 1, -3, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype
        )
        values[np.isnan(values)] = np.nan  # Quiet ones.
        values[:, :100] = np.reshape(np.meshgrid(special, special), (2, -1))
        values[:, 100:400] = 4 * rng.standard_normal((2, 300))
    return values


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("chip", UNLIKE_CHIPS)
@pytest.mark.parametrize("number", range(len(CASES)), ids=[case[1] for case in CASES])
def test_matches_numpy(number: int, chip: str) -> None:
    elements, _, reference, ulps = CASES[number]
    for element in elements.split():
        a, b = _inputs(TYPES[element])
        result = np.zeros_like(a)
        emulator.launch(_module(chip), [a, b, result], kernel=f"{element}_{number}", block=(THREADS,))
        expected = reference(a, b).astype(a.dtype)
        if element in INTEGERS:
            np.testing.assert_array_equal(result, expected, element)
        else:
            info = ml_dtypes.finfo(a.dtype)
            relative, absolute = ulps * float(info.eps), ulps * float(info.smallest_subnormal)
            np.testing.assert_allclose(
                result.astype(float), expected.astype(float), relative, absolute, err_msg=element
            )


@pytest.mark.parametrize("chip", [name for name in emulator.CHIPS if name.startswith("gfx")])
def test_the_abi_gives_ids_sizes_constants_and_scratch(chip: str) -> None:
    """Each thread of a 3-D launch writes its ids, and table[x] by way of a private array."""
    ids = [f"workitem.id.{axis}" for axis in "xyz"] + [f"workgroup.id.{axis}" for axis in "xyz"]
    hsaco = compile_ir(
        f"""@table = internal addrspace(4) constant [5 x i32] [i32 11, i32 22, i32 33, i32 44, i32 55]
        define amdgpu_kernel void @k(ptr addrspace(1) %out, i16 %small, double %wide) {{
          {chr(10).join(f"%id{i} = call i32 @llvm.amdgcn.{name}()" for i, name in enumerate(ids))}
          %hidden = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
          %grid.x = load i32, ptr addrspace(4) %hidden
          %entry = getelementptr i32, ptr addrspace(4) @table, i32 %id0
          %constant = load i32, ptr addrspace(4) %entry
          %array = alloca [8 x i32], addrspace(5)
          %slot = getelementptr i32, ptr addrspace(5) %array, i32 %id1
          store volatile i32 %constant, ptr addrspace(5) %slot
          %kept = load volatile i32, ptr addrspace(5) %slot
          %x = sext i16 %small to i32
          %y = fptosi double %wide to i32
          %s0 = mul i32 %kept, %grid.x
          %s1 = add i32 %s0, %x
          %s2 = add i32 %s1, %y
          %at = getelementptr [3 x [2 x [4 x [2 x [7 x [5 x i32]]]]]], ptr addrspace(1) %out,
                i32 0, i32 %id5, i32 %id4, i32 %id3, i32 %id2, i32 %id1, i32 %id0
          store i32 %s2, ptr addrspace(1) %at
          ret void
        }}""",
        chip,
    )
    out = np.zeros((3, 2, 4, 2, 7, 5), np.int32)
    report = emulator.launch(hsaco, [out, -7, 1000.0], grid=(4, 2, 3), block=(5, 7, 2))
    assert (out == 4 * np.array([11, 22, 33, 44, 55]) + 993).all()
    assert (report.grid, report.block, report.global_bytes_written) == ((4, 2, 3), (5, 7, 2), out.nbytes)


@pytest.mark.parametrize("chip", UNLIKE_CHIPS)
def test_compare_and_swap_loops_end_through_a_table_of_addresses(chip: str) -> None:
    hsaco = compile_ir(
        """define amdgpu_kernel void @k(ptr addrspace(1) %table) {
          %i = call i32 @llvm.amdgcn.workitem.id.x()
          %sums = load ptr, ptr addrspace(1) %table
          %global = addrspacecast ptr %sums to ptr addrspace(1)
          %which = urem i32 %i, 15
          %at = getelementptr half, ptr addrspace(1) %global, i32 %which
          atomicrmw fadd ptr addrspace(1) %at, half 1.0 syncscope("agent") seq_cst
          ret void
        }""",
        chip,
    )
    sums = np.zeros(16, np.float16)
    emulator.launch(hsaco, [np.uint64([sums.ctypes.data])], grid=(3,), block=(75,), buffers=[sums])
    assert sums.tolist() == [15] * 15 + [0]


@pytest.mark.parametrize("byte", range(4))
def test_scaled_fp8_conversions_pick_the_byte_that_llvm_means(byte: int) -> None:
    hsaco = compile_ir(
        f"""define amdgpu_kernel void @k(i32 %x, ptr addrspace(1) %wide, ptr addrspace(1) %pair) {{
          %w = call float @llvm.amdgcn.cvt.scalef32.f32.fp8(i32 %x, float 2.0, i32 {byte})
          store float %w, ptr addrspace(1) %wide
          %old = load <2 x half>, ptr addrspace(1) %pair
          %p = call <2 x half> @llvm.amdgcn.cvt.scalef32.f16.fp8(<2 x half> %old, i32 %x, float 2.0,
                                                                 i32 {byte}, i1 true)
          store <2 x half> %p, ptr addrspace(1) %pair
          ret void
        }}""",
        "gfx950",
    )
    x = np.array([1, 2, 3, 4], ml_dtypes.float8_e4m3fn).tobytes()
    wide, pair = np.float32([0]), np.float16([-1, -1])
    emulator.launch(hsaco, [x, wide, pair], block=(1,))
    assert [*wide, *pair] == [2 * (byte + 1), -1, 2 * (byte + 1)]


@pytest.mark.parametrize("byte", range(4))
def test_conversions_to_fp4_round_to_even_saturate_and_fill_the_byte_that_llvm_means(byte: int) -> None:
    hsaco = compile_ir(
        f"""define amdgpu_kernel void @k(float %x, float %y, <2 x half> %pair, ptr addrspace(1) %out) {{
          %a = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f32(i32 -1, float %x, float %y, float 2.0, i32 {byte})
          %b = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f16(i32 %a, <2 x half> %pair, float 1.0, i32 {3 - byte})
          store i32 %b, ptr addrspace(1) %out
          ret void
        }}""",
        "gfx950",
    )
    out, expected = np.zeros(4, np.uint8), [0xFF] * 4
    emulator.launch(hsaco, [5.0, -100.0, np.float16([0.75, -0.5]).tobytes(), out], block=(1,))
    expected[byte], expected[3 - byte] = 0xF4, 0x92
    assert list(out) == expected
