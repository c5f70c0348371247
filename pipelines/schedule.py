"""How an op is mapped to a chip."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ck_mlir.errors import ScheduleError

_LARGEST = 65536  # of any number in a schedule
_LENGTHS = {"block": 3, "waves": 2, "mma": 3, "cluster": 2, "per_thread": 3}
_CHOICES = {
    "pipeline": ("tiled", "iree"),
    "scheduler": ("intrawave", "interwave"),
    "copy": ("tma", "threads", "none"),
    "add_up": ("cluster", "launch"),
}


@dataclass(frozen=True)
class StreamK:
    """A fixed grid of workgroups that shares the tile x K iterations evenly.

    `grid` is CK's Grid_size; by default, as many workgroups as the chip holds at once. `select` is CK's
    Streamk_sel: with 1, only the tiles left over after whole rounds of the grid are shared; 2 to 4 share
    one to three more rounds; 0 shares none.
    """

    grid: int | None = None
    select: int = 1

    def __post_init__(self) -> None:
        if self.grid is not None:
            object.__setattr__(self, "grid", _count(self.grid, "StreamK's grid"))
        object.__setattr__(self, "select", _count(self.select, "StreamK's select", least=0, most=4))

    def __str__(self) -> str:
        return f"{self.grid or 'auto'}/{self.select}"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Any field that is left out is derived from the problem and the chip."""

    pipeline: str | None = None  # "tiled" or "iree"
    block: tuple[int, int, int] | None = None  # the M, N and K that a workgroup takes per step
    waves: tuple[int, int] | None = None  # its waves along M and N; on Hopper, its warpgroups
    mma: tuple[int, int, int] | None = None  # the matrix instruction's M, N and K
    stages: int | None = None  # how many steps' tiles LDS holds
    scheduler: str | None = None  # CDNA: "intrawave" or "interwave"
    cluster: tuple[int, int] | None = None  # Hopper: the workgroups along M and N that load their common tile once
    copy: str | None = None  # "none" for few rows. Hopper: also "tma" for every tensor that allows it, or "threads"
    split_k: int | None = None  # the number of workgroups that share each tile's K
    add_up: str | None = None  # Hopper: whether they add up their sums as a "cluster", or a second "launch" does
    stream_k: StreamK | None = None
    per_thread: tuple[int, int, int] | None = None  # a direct convolution's rows, columns and channels for each thread

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            object.__setattr__(self, name, _checked(name, value))
        if self.stream_k and self.split_k not in (None, 1):
            raise ScheduleError(f"split_k={self.split_k} and stream_k both divide K. Give one of them.")

    @classmethod
    def parse(cls, text: str) -> Schedule:
        """Read what `str(schedule)` prints, such as "block=256x128x32,waves=2x2,split_k=4"."""
        if not isinstance(text, str):
            raise ScheduleError(f"Schedule.parse takes text, such as 'block=256x128x32', not {text!r}.")
        known = [field.name for field in fields(cls)]
        settings: dict[str, Any] = {}
        for item in text.lower().replace(",", " ").split():
            name, _, value = item.partition("=")
            if name == "default" and not value:
                continue
            if name not in known or not value or name in settings:
                raise ScheduleError(
                    f"cannot read {item!r} in the schedule {text!r}. Write name=value, once each, as in "
                    f"block=256x128x32,waves=2x2. The names are {', '.join(known)}."
                )
            settings[name] = _from_text(name, value)
        return cls(**settings)

    @classmethod
    def from_ck(cls, instance: Mapping[str, Any] | str | os.PathLike[str], /) -> Schedule:
        """The schedule of a CK instance: its parameters by name, JSON or pasted C++, or a file of either.

        It is held to CK's rules for gfx942. `ck-mlir check` says which parameters are honoured and which are moot.
        """
        from ck_mlir import ck_instances  # only here, so that `import ck_mlir` does not wait for it

        return cls.parse(ck_instances.printed_schedule(ck_instances.read_one(instance)))

    def _given(self) -> dict[str, Any]:
        return {name: value for name in self.__dataclass_fields__ if (value := getattr(self, name)) is not None}

    def __str__(self) -> str:
        texts = {name: "x".join(map(str, x)) if name in _LENGTHS else x for name, x in self._given().items()}
        return ",".join(f"{name}={text}" for name, text in texts.items()) or "default"

    def __repr__(self) -> str:
        return f"Schedule({', '.join(f'{name}={value!r}' for name, value in self._given().items())})"


def _from_text(name: str, text: str) -> Any:
    def number(digits: str) -> int | str:
        return int(digits) if digits.isdecimal() and len(digits) < 20 else digits

    if name == "stream_k":
        grid, _, select = text.partition("/")
        return StreamK(None if grid == "auto" else number(grid), number(select or "1"))  # type: ignore[arg-type]
    return tuple(map(number, text.split("x"))) if name in _LENGTHS else number(text)


def _checked(name: str, value: Any) -> Any:
    if name in _CHOICES:
        if not isinstance(value, str) or value not in _CHOICES[name]:
            raise ScheduleError(f"{name}={value!r} is not known. Use {' or '.join(map(repr, _CHOICES[name]))}.")
        return value
    if name == "stream_k":
        if not isinstance(value, StreamK):
            raise ScheduleError(f"stream_k={value!r} must be a ck.StreamK, such as ck.StreamK(grid=304).")
        return value
    if name not in _LENGTHS:
        return _count(value, name)
    if not isinstance(value, list | tuple) or len(value) != _LENGTHS[name]:
        raise ScheduleError(f"{name}={value!r} must be {_LENGTHS[name]} integers, for {'MNK'[: _LENGTHS[name]]}.")
    what = f"an entry of {name}={tuple(value)}"
    return tuple(_count(x, what) for x in value)


def _count(value: Any, what: str, least: int = 1, most: int = _LARGEST) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise ScheduleError(f"{what} is {value!r}; it must be an integer from {least} to {most}.")
    return operator.index(value)
