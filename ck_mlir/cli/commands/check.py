"""Say whether a CK instance is legal, and what its schedule costs here.

INSTANCE is a file, - for standard input, or the text itself: C++ with its aliases, JSON with CK's parameter
names, or the names that ckProfiler prints. Each instance in it is held to CK's rules and then compiled. The status is
2 if any of them is refused.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import ck_mlir as ck
from ck_mlir import ck_instances
from ck_mlir.ck_instances import Instance, rules, sources
from ck_mlir.ck_instances.classes import UNIVERSAL_NAME
from ck_mlir.ck_instances.parameters import PARAMETERS, Effect
from ck_mlir.cli.parsing import options
from ck_mlir.cli.problems import instance_problem
from ck_mlir.inspect.resources import workgroup_limits
from ck_mlir.targets import Target

Record = dict[str, Any]  # what --json prints

_LABEL_WIDTH, _PAGE_WIDTH = 13, 120
_INTERWAVE_PIPELINES = ("v1", "v2")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("instance", metavar="INSTANCE", help="a file, -, or the text itself")
    options.add_target(parser, default=ck_instances.DEFAULT_TARGET)
    parser.add_argument(
        "--sizes",
        type=_sizes,
        default={},
        metavar="NAME=N,...",
        help="M, N, K for a GEMM; G, N, K, C, input, filter, stride, pad for a convolution; by default, whole tiles",
    )
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    source, status = arguments.instance, options.RAN
    instances = sources.read_file(sys.stdin.buffer) if source == "-" else sources.read(source)
    for instance in instances:
        record = _examine(instance, arguments.target, arguments.sizes)
        print(json.dumps(record) if arguments.json else _as_text(record), flush=True)
        if record["error"]:
            print(f"ck-mlir: {f'{instance.place}: ' * (len(instances) > 1)}{record['error']}", file=sys.stderr)
            status = options.REFUSED
    return status


def _sizes(text: str) -> dict[str, int]:
    items = [re.fullmatch(r"([A-Za-z]+)=([0-9]{1,10})", item) for item in text.replace(",", " ").split()]
    sizes = {item[1]: int(item[2]) for item in items if item}
    if len(sizes) != len(items) or not all(size or name == "pad" for name, size in sizes.items()):
        raise options.UsageError(f"cannot read --sizes {text!r}. Write positive sizes, once each, as in M=512,K=64.")
    return sizes


def _examine(instance: Instance, target: Target, sizes: Mapping[str, int]) -> Record:
    verdict = rules.check(instance, target)
    record: Record = {
        "type_string": instance.type_string,
        "class": instance.device_class.name,
        "target": target.name,
        "legal": not verdict.broken,
        "broken": verdict.broken,
        "unchecked": verdict.unchecked,
        "notes": list(_notes(instance)),
        "error": None,
    }
    try:
        schedule = ck.Schedule.parse(ck_instances.printed_schedule(instance, target))
        op = instance_problem.op_of(instance, target, sizes)
        kernel = ck.compile(op, target.label, schedule)
    except ck.ScheduleError as error:
        return record | {"error": str(error)}
    return record | {
        "problem": repr(op),
        "sizes": instance_problem.default_sizes(instance) | dict(sizes),
        "schedule": str(kernel.schedule),
        "resources": _resources(kernel, target),
        **_parameters(instance, target),
    }


def _resources(kernel: ck.Kernel, target: Target) -> Record:
    """Of the kernel that multiplies. Stream-K has a small second one that adds up partial tiles."""
    main = max(kernel.resources.kernels.values(), key=lambda x: x.lds_bytes or 0)
    limits = workgroup_limits(main, target)
    resident = min(limits.values())
    return {
        **{name: value for name, value in vars(main).items() if name != "kernels"},
        "workgroups_per_cu": resident,
        "limited_by": [name for name, count in limits.items() if count == resident],
    }


def _parameters(instance: Instance, target: Target) -> Record:
    """Every parameter, as honoured or as moot."""
    left_out = instance_problem.left_out(instance, target)
    record: Record = {"honoured": {}, "moot": {}}
    for name, value in instance.values.items():
        effect = Effect(False, left_out[name]) if name in left_out else PARAMETERS[name].effect
        record["honoured" if effect.is_honoured else "moot"][name] = {"value": value, "why": effect.how}
    return record | {"assumed": list(instance.assumed)}


def _notes(instance: Instance) -> Iterator[str]:
    for name, values in instance.listed.items():
        yield f"{name} lists {', '.join(values)}; this is {instance[name]}. Give one value to check another."
    if instance.printed and "ADataType" in instance.assumed:
        example = '{"type_string": NAME, "ADataType": "F32"}'
        yield f"A name gives no types, so A is taken for {instance['ADataType']}. To set it, write {example}."
    own = instance.device_class.name
    if instance.printed and instance.printed.partition("<")[0] not in (own, UNIVERSAL_NAME):
        yield f"Its tile is held to the rules of {own}, and compiled for that class's problem."
    if instance.labels:
        yield f"Not parameters, but labels: {', '.join(instance.labels)}."
    version = instance.values.get("BlkGemmPipelineVer", "v1")
    if instance.is_interwave and version not in _INTERWAVE_PIPELINES:
        yield f"CK has no Interwave form of pipeline {version} and would not build this. Here the version is moot."


def _as_text(record: Record) -> str:
    lines = [record["type_string"]]
    for label, text in _rows(record):
        first, indent = f"  {label}".ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH
        lines += textwrap.wrap(text, _PAGE_WIDTH, initial_indent=first, subsequent_indent=indent)
    return "\n".join(lines)


def _rows(record: Record) -> Iterator[tuple[str, str]]:
    if record["broken"]:
        names = dict.fromkeys(sentence.partition(":")[0] for sentence in record["broken"])
        yield "rules", f"not legal on {record['target']}: it breaks {', '.join(names)}"
    else:
        yield "rules", f"legal on {record['target']}{', as far as it is given' * bool(record['unchecked'])}"
    yield "unchecked", ", ".join(f"{rule} lacks {name}" for rule, name in record["unchecked"].items())
    if not record["error"]:
        used = record["resources"]
        yield "schedule", record["schedule"]
        yield "problem", ",".join(f"{name}={size}" for name, size in record["sizes"].items())
        yield "", record["problem"]
        yield "registers", f"{used['vgprs']} VGPRs, {used['agprs']} AGPRs, {used['sgprs']} SGPRs"
        yield "LDS", f"{used['lds_bytes']} bytes"
        yield "scratch", f"{used['scratch_bytes']} bytes per lane"
        resident = f"workgroups per compute unit: {used['workgroups_per_cu']}; waves per SIMD: {used['waves_per_simd']}"
        yield "occupancy", f"{resident}; limited by {' and '.join(used['limited_by'])}"
        for status in ("honoured", "moot"):
            yield from ((status, text) for text in _by_reason(record[status]))
        yield "assumed", ", ".join(record["assumed"])
    yield from (("note", note) for note in record["notes"])


def _by_reason(parameters: Mapping[str, Record]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for name, entry in parameters.items():
        value = entry["value"]
        shown = f"<{','.join(map(str, value))}>" if isinstance(value, tuple) else value
        groups.setdefault(entry["why"], []).append(f"{name}={shown}")
    return [f"{', '.join(settings)}: {why}" for why, settings in groups.items()]
