"""Read a file of CK instances, and run each distinct schedule among them on the emulator.

    python benchmarks/sweep_instances.py INSTANCES

The file is anything that `ck-mlir check` reads. A schedule is run once for each kind of op that it is listed
with, or with --layouts once for each layout and type as well, at a small size that is ragged on every axis.
The status is 1 if an instance is refused or a kernel is wrong.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from pathlib import Path

import ck_mlir as ck
from ck_mlir import ck_instances
from ck_mlir.ck_instances import DEFAULT_TARGET, Instance
from ck_mlir.cli.problems.instance_problem import op_of


def ragged_sizes(instance: Instance) -> dict[str, int]:
    """Over one tile along M and N, and over three steps along K."""
    m, n, k = (instance[f"{axis}PerBlock"] for axis in "MNK")
    if not instance.device_class.is_conv:
        return {"M": m + 13, "N": n + 8, "K": 3 * k + 8}
    batch = m // 5 ** instance["NDimSpatial"] + 1
    return {"G": 2, "N": batch, "K": n + 8, "C": k // 2 + 8, "input": 9, "filter": 3, "stride": 2, "pad": 1}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("instances", type=Path)
    parser.add_argument("--layouts", action="store_true", help="run a schedule for each of its layouts and types")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".* spills ")  # they are listed below

    rows, refused, cases = ck_instances.read(arguments.instances), 0, {}
    for row in rows:
        try:
            for instance in row.variants():
                op = op_of(instance, DEFAULT_TARGET, ragged_sizes(instance)) if arguments.layouts else None
                schedule = ck.Schedule.parse(ck_instances.printed_schedule(instance))
                cases.setdefault((schedule, instance.device_class.is_conv, op), instance)
        except ck.Error as error:
            refused += 1
            print(f"REFUSED {row.place}: {error}")
    schedules = {schedule for schedule, *_ in cases}
    print(f"{len(rows) - refused} of {len(rows)} rows accepted: {len(schedules)} schedules, {len(cases)} kernels")

    failed = spilled = 0
    for (schedule, *_), instance in cases.items():
        try:
            op = op_of(instance, DEFAULT_TARGET, ragged_sizes(instance))
            kernel = ck.compile(op, DEFAULT_TARGET.name, schedule)
            ck.verify(kernel, device=f"emulator:{DEFAULT_TARGET}")
        except ck.Error as error:
            failed += 1
            print(f"FAILED {instance.place} {schedule}: {error}", flush=True)
            continue
        used = kernel.resources
        spilled += bool(used.scratch_bytes)
        outcome = f"SPILLS {used.scratch_bytes} bytes" if used.scratch_bytes else "ok"
        print(f"{outcome} {instance.place} {schedule}: {used.vgprs} VGPRs, {used.lds_bytes} bytes of LDS", flush=True)
    print(f"{len(cases) - failed} of {len(cases)} kernels match numpy; {spilled} spill")
    return int(bool(refused or failed))


if __name__ == "__main__":
    sys.exit(main())
