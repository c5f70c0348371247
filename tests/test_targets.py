import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir.runtime.device import DeviceInfo
from ck_mlir.targets import TARGETS, target_of
from support import random


@pytest.mark.parametrize(
    ("chip", "lds_bytes", "workgroups"),
    [
        ("gfx950", 32768, 4),  # 26 units of 1,280 bytes each, of 128
        ("gfx950", 32000, 5),
        ("gfx950", 163840, 1),
        ("gfx942", 32768, 2),
        ("gfx942", 21845, 2),  # a third of the LDS, but not in whole units of 512
        ("gfx1100", 43520, 2),
        ("gfx1201", 43008, 3),
        ("sm_90a", 115712, 2),
        ("sm_90a", 115713, 1),
        ("sm_90a", 232448, 1),
    ],
)
def test_lds_is_given_out_in_whole_units(chip, lds_bytes, workgroups):
    assert TARGETS[chip].workgroups_by_lds(lds_bytes) == workgroups


@pytest.mark.parametrize("target", [x for x in TARGETS.values() if x.lds_bytes], ids=lambda x: x.label)
def test_a_share_of_lds_is_the_most_that_fits(target):
    for workgroups in range(target.lds_pools, 17):
        share = target.lds_for_each_of(workgroups)
        assert target.workgroups_by_lds(share + 1) < workgroups <= target.workgroups_by_lds(share)
    assert target.lds_for_each_of(1) == target.lds_bytes


def test_an_mi308x_has_its_own_defaults_and_runs_any_gfx942_kernel(tmp_path):
    a, b, schedule = random(32, 64), random(64, 32), ck.Schedule(block=(32, 32, 64), stream_k=ck.StreamK())
    with ck.record() as launches:
        for device in ("emulator:gfx942", "emulator:mi308x"):
            ck.gemm(a, b, schedule=schedule, device=device)
    assert launches[0].schedule.stream_k.grid * 80 == launches[-1].schedule.stream_k.grid * 304

    for target, device in (("mi308x", "emulator:gfx942"), ("gfx942", "emulator:mi308x")):
        ck.compile(ck.Gemm.like(a, b), target, schedule).save(tmp_path / target)
        loaded = ck.load(tmp_path / target)
        assert loaded.target == "gfx942"
        assert f" for {target}:" in repr(loaded)
        np.testing.assert_allclose(loaded(a, b, device=device), a.astype(float) @ b.astype(float), atol=0.02)


@pytest.mark.parametrize(
    ("chip", "units", "caches"), [("sm_90a", 114, 1), ("gfx942", 228, 6), ("gfx942", 38, 1), ("gfx950", 128, 4)]
)
def test_a_device_has_its_own_count_of_compute_units(chip, units, caches):
    target = target_of(DeviceInfo("gpu", chip, "a smaller product, or a partition", units))
    assert (target.label, target.compute_units, target.l2_caches) == (chip, units, caches)
    assert target is target_of(DeviceInfo("another", chip, "", units))


def test_a_kernel_for_a_partition_fills_it_and_remembers_it(tmp_path):
    a, b, partition = random(200, 256), random(256, 200), target_of(DeviceInfo("gpu", "gfx942", "", 114))
    ck.compile(ck.Gemm.like(a, b), partition, "block=32x32x64,stream_k=auto").save(tmp_path)
    loaded = ck.load(tmp_path)
    assert loaded.schedule.stream_k.grid % 114 == 0 and "114 compute units" in str(loaded)
    np.testing.assert_allclose(loaded(a, b, device="emulator:gfx942"), a.astype(float) @ b.astype(float), atol=0.05)
