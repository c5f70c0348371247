"""List the devices of this machine, and say why a kind of GPU is unavailable."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from ck_mlir.cli.parsing import options
from ck_mlir.runtime import list_devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    devices = list_devices()
    if arguments.json:
        print(json.dumps([asdict(device) for device in devices]))
        return options.RAN
    width = max(len(device.name) for device in devices)
    print(f"{'DEVICE':{width}}  {'TARGET':7}  DESCRIPTION")
    for device in devices:
        description = device.description if device.available else f"unavailable: {device.description}"
        print(f"{device.name:{width}}  {device.target or '-':7}  {description}")
    return options.RAN
