"""Instances of CK's XDL device classes: reading them, holding them to CK's rules, and their schedules."""

from ck_mlir.ck_instances.instance import Instance
from ck_mlir.ck_instances.schedules import DEFAULT_TARGET, printed_schedule
from ck_mlir.ck_instances.sources import read, read_one

__all__ = ["DEFAULT_TARGET", "Instance", "printed_schedule", "read", "read_one"]
