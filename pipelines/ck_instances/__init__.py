"""Instances of CK's XDL device classes: reading them, holding them to CK's rules, and their schedules."""

from __future__ import annotations

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.ck_instances import rules
from ck_mlir.pipelines.ck_instances.instance import Instance
from ck_mlir.pipelines.ck_instances.sources import Source, read
from ck_mlir.pipelines.schedule import Schedule, StreamK
from ck_mlir.targets import TARGETS, Target

__all__ = ["DEFAULT_TARGET", "Instance", "Source", "read", "read_one", "rules", "schedule_of"]

DEFAULT_TARGET = TARGETS["gfx942"]


def read_one(source: Source) -> Instance:
    first, *others = read(source)
    if others:
        raise ScheduleError(
            f"there are {1 + len(others)} instances ({first.place}, {others[0].place}{', ...' * (len(others) > 1)}), "
            "and a schedule comes from one. Pass one at a time."
        )
    return first


def schedule_of(instance: Instance, target: Target = DEFAULT_TARGET) -> Schedule:
    """Raises if the instance breaks CK's rules. The target only decides those, and the MFMA's K."""
    if broken := rules.check(instance, target).broken:
        raise ScheduleError(f"CK would not build this instance for {target}:" + "".join(f"\n  {x}" for x in broken))
    mma = rules.square_mfma(instance, target)
    if mma is None:
        raise ScheduleError(
            f"MPerXDL={instance['MPerXDL']} by NPerXDL={instance['NPerXDL']} is legal in CK, but ck_mlir has no "
            "multi-block MFMA. Use 32 by 32, or 16 by 16."
        )
    return Schedule(
        block=(instance["MPerBlock"], instance["NPerBlock"], instance["KPerBlock"]),
        waves=(rules.waves(instance, "M"), rules.waves(instance, "N")),
        mma=mma.shape,
        scheduler="interwave" if instance.is_interwave else "intrawave",
        stream_k=StreamK() if instance.device_class.is_stream_k else None,
    )
