"""One instance of a device class, with every value checked and in its one spelling."""

from __future__ import annotations

import collections
import itertools
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ck_mlir.ck_instances.classes import DeviceClass
from ck_mlir.ck_instances.kinds import dtype_of
from ck_mlir.ck_instances.parameters import PARAMETERS, REQUIRED
from ck_mlir.errors import ScheduleError
from ck_mlir.targets import TARGETS

_PREFETCH_STAGES = {"v1": 1, "v3": 2, "v4": 4, "v5": 3}
_BYTES_IN_FLIGHT = 32768  # per compute unit, which pipeline v2 prefetches enough tiles to reach

brief = reprlib.Repr()
brief.maxstring = 100


@dataclass(frozen=True)
class Instance:
    """Indexing gives a parameter. Only those that tune CK's data movement can be absent."""

    device_class: DeviceClass
    values: Mapping[str, Any]
    assumed: tuple[str, ...]  # the values that were not given
    listed: Mapping[str, tuple[Any, ...]]  # where several were given, all of them
    place: str = ""  # in the text that it came from
    labels: Mapping[str, Any] = field(default_factory=dict)  # keys that only say where it came from
    printed: str = ""  # the name that it was read from, which may be that of a class like `device_class`
    partition: str = ""  # how the run that printed it divided K, as part of a schedule

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    @property
    def is_interwave(self) -> bool:
        return "Interwave" in (self.values.get("LoopSched"), self.values.get("BlkGemmPipeSched"))

    @property
    def compute_types(self) -> tuple[str, str]:
        """What A and B are converted to before they are multiplied."""
        return self["AComputeDataType"], self.values.get("BComputeDataType", self["AComputeDataType"])

    @property
    def type_string(self) -> str:
        """What CK's GetTypeString returns, with ? for a parameter that is absent."""
        if self.printed:
            return self.printed
        fields = collections.defaultdict(lambda: "?", self.values, name=self.device_class.name)
        if self.device_class.is_universal:
            fields["PrefetchStages"] = str(self._prefetch_stages())
        return self.device_class.type_string.format_map(fields)

    def variants(self) -> Iterator[Instance]:
        """The instance under each combination of the values that were listed."""
        for combination in itertools.product(*self.listed.values()):
            yield replace(self, values={**self.values, **dict(zip(self.listed, combination, strict=True))}, listed={})

    def _prefetch_stages(self) -> int:
        if stages := _PREFETCH_STAGES.get(self["BlkGemmPipelineVer"]):
            return stages
        a, b = (dtype_of(self[f"{operand}DataType"], TARGETS["gfx942"]).size for operand in "AB")
        tile_bytes = (self["MPerBlock"] * a + self["NPerBlock"] * b) * self["KPerBlock"]
        share = _BYTES_IN_FLIGHT // max(256 // self["BlockSize"], 1)
        return min(max(-(-share // tile_bytes), 2), 8)


def instantiate(device_class: DeviceClass, given: Mapping[str, Any]) -> Instance:
    """`given` holds parameters of the class, as integers, names and tuples."""
    values, listed = {}, {}
    for name, value in given.items():
        parameter = PARAMETERS[name]
        options = value if parameter.may_be_listed and isinstance(value, tuple) and value else (value,)
        options = tuple(dict.fromkeys(_checked(name, option) for option in options))
        values[name] = parameter.usual if parameter.usual in options else options[0]
        if len(options) > 1:
            listed[name] = options
    if missing := [name for name in REQUIRED if name not in given]:
        raise ScheduleError(f"the instance lacks {', '.join(missing)}. It needs at least {', '.join(REQUIRED)}.")
    values = _usual_values(device_class, values) | values
    values = {name: values[name] for name in device_class.parameters if name in values}
    _check_tensors(device_class, values)
    return Instance(device_class, values, tuple(name for name in values if name not in given), listed)


def conv_axes(rank: int) -> dict[str, str]:
    """The channels-last layout of each tensor."""
    image, taps = "DHW"[-rank:], "ZYX"[-rank:]
    return {"ALayout": f"N{image}GC", "BLayout": f"GK{taps}C", "ELayout": f"N{image}GK"}


def _checked(name: str, value: Any) -> Any:
    try:
        return PARAMETERS[name].kind(value)
    except ValueError as expected:
        remedy = " If that is an alias, paste its definition too." * isinstance(value, str)
        raise ScheduleError(f"{name} is {brief.repr(value)}; it must be {expected}.{remedy}") from None


def _usual_values(device_class: DeviceClass, given: Mapping[str, Any]) -> dict[str, Any]:
    """CK's defaults where it has them, and otherwise its most common problem: f16, and K fastest."""
    usual = {name: parameter.usual for name, parameter in PARAMETERS.items() if parameter.usual is not None}
    if device_class.is_conv:
        rank = given.get("NDimSpatial") or sum(axis in given.get("ALayout", "") for axis in "DHW") or 2
        usual |= {"NDimSpatial": rank, **conv_axes(rank)}
    else:
        usual |= {"ALayout": "Row", "BLayout": "Col", "ELayout": "Row"}
    a = given.get("ADataType", "F16")
    e = given.get("EDataType", a)
    compute = given.get("AComputeDataType", a if device_class.is_conv else e)
    d_count = len(given.get("DsDataType", given.get("DsLayout", ())))
    return usual | {
        **dict.fromkeys(("ADataType", "BDataType"), a),
        **dict.fromkeys(("EDataType", "CShuffleDataType"), e),
        **dict.fromkeys(("AComputeDataType", "BComputeDataType"), compute),
        "AccDataType": {"I8": "I32", "F64": "F64"}.get(compute, "F32"),
        "DsLayout": (given.get("ELayout", usual["ELayout"]),) * d_count,
        "DsDataType": (e,) * d_count,
    }


def _check_tensors(device_class: DeviceClass, values: Mapping[str, Any]) -> None:
    ds_layouts, ds_types = values.get("DsLayout", ()), values.get("DsDataType", ())
    if len(ds_layouts) != len(ds_types):
        raise ScheduleError(f"DsLayout is {ds_layouts} and DsDataType is {ds_types}; each needs one entry per D.")
    layouts = [(name, values[name]) for name in ("ALayout", "BLayout", "ELayout")]
    for name, layout in (*layouts, *(("DsLayout", x) for x in ds_layouts)):
        if not device_class.is_conv:
            if layout not in ("Row", "Col"):
                raise ScheduleError(f"{name} is {layout}, but {device_class.name} is a GEMM. Use Row or Col.")
        elif (name, layout) != ("DsLayout", "GK"):
            axes = conv_axes(values["NDimSpatial"])[name.replace("Ds", "E")]
            if sorted(layout) not in (sorted(axes), sorted(axes.replace("G", ""))):
                raise ScheduleError(
                    f"{name} is {layout}, but NDimSpatial={values['NDimSpatial']} needs the axes of {axes}."
                )
