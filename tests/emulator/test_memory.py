"""Loads, stores and atomics in every address space, and what the report counts of them."""

import ml_dtypes
import numpy as np
import pytest
from emulator.toolchain import LANE, check, run

from ck_mlir import emulator

BYTES = np.arange(0x80, 0x100, dtype=np.uint8)
MASKED = 0x80000000
WAIT = "s_waitcnt vmcnt(0) lgkmcnt(0)"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("buffer_load_ubyte v0, v4, s[16:19], 2 offen offset:4", 0x87),
        ("buffer_load_sshort v0, off, s[16:19], 0 offset:2", 0xFFFF8382),
        ("buffer_load_dwordx3 v[0:2], v4, s[16:19], 0 offen", [[0x84838281, 0x88878685, 0x8C8B8A89]]),
        ("buffer_load_sbyte_d16 v0, v4, s[16:19], 0 offen", 0x1111FF81),
        ("v_mov_b32 v4, -4; buffer_load_ubyte v0, v4, s[16:19], 0 offen offset:5", 0x81),
        ("global_load_short_d16_hi v0, v4, s[16:17] offset:-1", 0x81802222),
        ("v_mov_b64 v[2:3], s[16:17]; global_load_dwordx2 v[0:1], v[2:3], off", [[0x83828180, 0x87868584]]),
        ("v_mov_b64 v[2:3], s[16:17]; flat_load_ushort v0, v[2:3] offset:6", 0x8786),
        (
            f"s_mov_b32 s8, 4; s_load_dwordx8 s[8:15], s[16:17], s8 offset:8; {WAIT}; v_mov_b32 v0, s15",
            0xABAAA9A8,
        ),
        (
            "scratch_store_dword off, v40, off offset:8; scratch_load_dword v0, v4, off offset:7",
            list(range(64)),
        ),
        ("ds_write_b16_d16_hi v1, v0; ds_read_u8_d16 v0, v4", 0x11110011),
        ("ds_write2st64_b32 v1, v0, v4 offset1:2; ds_read2_b32 v[0:1], v1 offset0:128", [[1, 0x11112222]]),
        (
            "ds_write_b128 v1, v[0:3] offset:16; ds_read2_b64 v[0:3], v1 offset0:3 offset1:2",
            [[0, 0, 0x11112222, 0]],
        ),
        ("ds_read_b32 v0, v1", 0x7FFF7FFF),  # Never written, so NaN.
    ],
)
def test_load(code: str, expected: object) -> None:
    check(code, expected, memory=BYTES.copy(), v0=0x11112222, v4=1)


def test_a_buffer_checks_each_dword_of_a_wide_access() -> None:
    memory = np.uint32([1, 2, 3, 4])
    code = """s_mov_b32 s18, 12; buffer_load_dwordx4 v[0:3], off, s[16:19], 0
        buffer_store_dwordx2 v[4:5], off, s[16:19], 0 offset:8"""
    check(code, [[1, 2, 3, 0]], memory=memory, v3=9, v4=7, v5=8)
    assert memory.tolist() == [1, 2, 7, 4]


def test_scratch_through_a_buffer_descriptor() -> None:
    code = """s_movk_i32 s8, 0x200; buffer_store_dword v40, off, s[0:3], s8 offset:4
        buffer_load_dword v0, v1, s[0:3], 0 offen"""
    check(code, list(range(64)), "gfx90a", v1=12)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("buffer_store_byte v0, off, s[16:19], 1", "0044000000000000"),
        ("buffer_store_short_d16_hi v0, off, s[16:19], 0 offset:2", "0000221100000000"),
        ("global_store_dwordx2 v2, v[0:1], s[16:17]", "4433221101000000"),
    ],
)
def test_store(code: str, expected: str) -> None:
    memory = np.zeros(8, np.uint8)
    run(code, memory=memory, v0=0x11223344, v1=1)
    assert memory.tobytes().hex() == expected


def test_lanes_beyond_a_buffer_read_zero_store_nothing_and_are_not_counted() -> None:
    memory = np.full(64, 7, np.uint32)
    offsets = np.where(LANE % 2, MASKED, 4 * LANE).astype(np.uint32)
    code = "buffer_load_dword v0, v1, s[16:19], 4 offen; buffer_store_dword v2, v1, s[16:19], 4 offen"
    result, idle = run(code, memory=memory, v0=5, v1=offsets, v2=9), run("")
    assert result.v[0].tolist() == [7, 0] * 32
    assert memory.tolist() == [7, 9] * 32
    assert result.report.global_bytes_read - idle.report.global_bytes_read == 128
    assert result.report.global_bytes_written - idle.report.global_bytes_written == 128


@pytest.mark.parametrize(
    ("load", "size"),
    [("buffer_load_dword v1, s[16:19], 0 offen lds", 4), ("global_load_lds_dwordx4 v1, s[16:17]", 16)],
)
def test_load_into_lds(load: str, size: int) -> None:
    code = f"s_mov_b32 m0, 32; {load}; {WAIT}; ds_read_b32 v0, v2 offset:32"
    offsets = (size * LANE).astype(np.uint32)
    check(
        code,
        (63 - LANE).astype(np.uint32) * (size // 4),
        memory=np.arange(256, dtype=np.uint32),
        v1=offsets[::-1],
        v2=offsets,
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_transposing_read(dtype: type) -> None:
    per_lane = 8 // dtype().itemsize
    data = np.random.default_rng(0).integers(0, 256, (64, per_lane)).astype(dtype)
    expected = np.zeros_like(data)
    for lane, j in np.ndindex(data.shape):
        expected[lane, j] = data[lane // 16 * 16 + (16 * j + lane % 16) // per_lane, lane % per_lane]
    code = f"v_lshlrev_b32 v2, 3, v40; ds_write_b64 v2, v[0:1]; ds_read_b64_tr_b{64 // per_lane} v[0:1], v2"
    check(code, expected.view(np.uint32), v0=data.view(np.uint32))


def test_colliding_atomics_take_turns() -> None:
    memory = np.zeros(2, np.uint32)
    code = "v_and_b32 v1, 4, v40; global_atomic_add v0, v1, v2, s[16:17] sc0"
    result = run(code, memory=memory, waves=2, groups=2, v2=1)
    assert memory.tolist() == [128, 128]
    assert sorted(result.v[0]) == sorted([*range(128)] * 2)


@pytest.mark.parametrize(
    ("opcode", "dtype", "data"),
    [
        ("add_f32 v0", np.float32, np.float32([[0.5]])),
        ("add_f64 v[0:1]", np.float64, np.float64([[0.5]])),
        ("pk_add_f16 v0", np.float16, np.float16([[0.5, -1]])),
        ("pk_add_bf16 v0", ml_dtypes.bfloat16, np.array([[0.5, -1]], ml_dtypes.bfloat16)),
    ],
)
def test_float_atomics(opcode: str, dtype: type, data: np.ndarray) -> None:
    memory = np.ones(data.size, dtype)
    run(f"buffer_atomic_{opcode}, off, s[16:19], 0", "gfx950", memory=memory, v0=data.view(np.uint32))
    np.testing.assert_array_equal(memory.astype(float), 1 + 64 * data[0].astype(float))


def test_only_one_compare_and_swap_wins() -> None:
    memory = np.uint64([2**40])
    new, expected = (LANE + 1).astype(np.uint64), np.uint64(2**40)
    result = run("buffer_atomic_cmpswap_x2 v[0:3], off, s[16:19], 0 sc0", memory=memory, v0=new, v2=expected)
    assert memory[0] == 1
    assert result.v[:2].T.copy().view(np.uint64).ravel().tolist() == [2**40] + [1] * 63


def test_lds_atomics_of_several_waves_do_not_race() -> None:
    code = f"""ds_write_b32 v1, v1; {WAIT}; s_barrier
        ds_add_u32 v1, v40; {WAIT}; s_barrier; ds_read_b32 v0, v1"""
    assert (run(code, waves=2).v[0] == sum(range(128))).all()


@pytest.mark.parametrize(
    ("chip", "access", "address", "extra_cycles"),
    [
        ("gfx942", "ds_read_b32 v0, v4", 4 * LANE, 0),
        ("gfx942", "ds_read_b32 v0, v4", 0 * LANE, 0),  # One address is a broadcast.
        ("gfx942", "ds_read_u16 v0, v4", 2 * LANE, 0),
        ("gfx942", "ds_read_b32 v0, v4", 8 * LANE, 2),  # Two-way, in both half-waves.
        ("gfx942", "ds_read_b32 v0, v4", 128 * (LANE % 32), 62),
        ("gfx950", "ds_read_b32 v0, v4", 128 * (LANE % 32), 15),
        ("gfx942", "ds_read_b64 v[0:1], v4", 16 * LANE, 4),
        ("gfx942", "ds_read_b128 v[0:3], v4", 16 * LANE, 0),
        ("gfx950", "ds_read_b128 v[0:3], v4", 16 * LANE, 0),
        # Lanes 0-3 share their banks with lanes 20-23, which a read serves together and a write apart.
        ("gfx942", "ds_read_b128 v[0:3], v4", 16 * (LANE ^ (LANE & 16) >> 2), 8),
        ("gfx942", "ds_write_b128 v4, v[0:3]", 16 * (LANE ^ (LANE & 16) >> 2), 0),
    ],
)
def test_bank_conflicts(chip: str, access: str, address: np.ndarray, extra_cycles: int) -> None:
    report = run(access, chip, v4=address.astype(np.uint32)).report
    assert list(report.lds_bank_conflicts_by_pc.values()) == [extra_cycles]
    assert report.lds_bank_conflicts == extra_cycles


def test_workgroups_can_be_shuffled_or_picked() -> None:
    def tickets(**options: object) -> list[int]:
        code = "s_mov_b64 exec, 1; global_atomic_add v0, v1, v2, s[16:17] sc0"
        return run(code, groups=8, options=emulator.Options(**options), v0=99, v2=1).v[0, ::64].tolist()

    assert tickets() == [*range(8)]
    assert sorted(tickets(shuffle_seed=1)) == tickets() != tickets(shuffle_seed=1)
    assert tickets(workgroups=(6, 2, 50)) == [99, 99, 0, 99, 99, 99, 1, 99]
