"""The schedule that has a CK instance's tile."""

from __future__ import annotations

from ck_mlir.ck_instances import rules
from ck_mlir.ck_instances.instance import Instance
from ck_mlir.errors import ScheduleError
from ck_mlir.targets import TARGETS, Target

DEFAULT_TARGET = TARGETS["gfx942"]


def printed_schedule(instance: Instance, target: Target = DEFAULT_TARGET) -> str:
    """For `Schedule.parse`. Raises if it breaks CK's rules. The target only decides those, and the MFMA's K."""
    if broken := rules.check(instance, target).broken:
        raise ScheduleError(f"CK would not build this instance for {target}:" + "".join(f"\n  {x}" for x in broken))
    mma = rules.square_mfma(instance, target)
    if mma is None:
        raise ScheduleError(
            f"MPerXDL={instance['MPerXDL']} by NPerXDL={instance['NPerXDL']} is legal in CK, but ck_mlir has no "
            "multi-block MFMA. Use 32 by 32, or 16 by 16."
        )
    fields = [
        f"block={instance['MPerBlock']}x{instance['NPerBlock']}x{instance['KPerBlock']}",
        f"waves={rules.waves(instance, 'M')}x{rules.waves(instance, 'N')}",
        f"mma={mma.m}x{mma.n}x{mma.k}",
        f"scheduler={'interwave' if instance.is_interwave else 'intrawave'}",
        instance.partition or "stream_k=auto" * instance.device_class.is_stream_k,
    ]
    return ",".join(filter(None, fields))
