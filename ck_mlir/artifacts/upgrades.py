"""Older versions of the manifest, rewritten as the present one.

Each step states its own version's rules, as the code that once wrote them is free to change.
"""

from __future__ import annotations

from typing import Any

Fields = dict[str, Any]


def of_manifest(fields: Fields) -> Fields:
    for version, upgrade in enumerate((_from_version_1, _from_version_2), 1):
        fields = upgrade(fields) if fields["version"] <= version else fields
    return fields


def _from_version_2(fields: Fields) -> Fields:
    """One schedule served all sizes, and any sizes were allowed."""
    entries: list[Fields] = [{**x, "regions": [], "schedule": None} for x in fields["entries"]]
    return {**fields, "promises": [], "compute_units": None, "entries": entries}


def _from_version_1(fields: Fields) -> Fields:
    """It listed neither the arguments of an entry's function nor the table's columns, and its grids had one axis."""

    def argument(kind: str, name: str, words: int = 0) -> Fields:
        return {"kind": kind, "name": name, "words": words}

    tensors = [argument("tensor", p["name"]) for p in fields["parameters"] if "shape" in p]
    scalars = [p for p in fields["parameters"] if "shape" not in p]
    numbers = [argument("scalar", p["name"], 2 if p["dtype"] == "f64" else 1) for p in scalars]
    numbers += [argument("size", name, 1) for name in fields["sizes"]]

    def entry(old: Fields) -> Fields:
        workspaces = [argument("workspace", x["name"]) for x in old["workspaces"]]
        if old["group_tiles"] is None:
            arguments, table = [*tensors, *workspaces, *numbers], None
        else:
            counts = argument("size", "_groups", 1), argument("size", "_tiles", 1)
            arguments = [argument("table", "table"), *workspaces, *counts]
            table = [argument("size", "_first_tile", 1), *tensors, *numbers]
        launches = old["launches"] and [
            {**x, "workgroups": x["grid"][0], "grid_width": None, "workload": None} for x in old["launches"]
        ]
        return {**old, "arguments": arguments, "table": table, "launches": launches}

    return {**fields, "entries": list(map(entry, fields["entries"]))}
