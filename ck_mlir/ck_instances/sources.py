"""Instances from what a user has: named parameters, JSON, pasted C++ or printed names, as text or in a file."""

from __future__ import annotations

import collections
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

from ck_mlir.ck_instances import cpp, printed
from ck_mlir.ck_instances.classes import BY_KEY, BY_NAME, CLASSES, DeviceClass
from ck_mlir.ck_instances.instance import Instance, brief, instantiate
from ck_mlir.ck_instances.parameters import LEFT_OPEN, PARAMETERS, SYNONYMS, TUNING
from ck_mlir.errors import ScheduleError

Source = Mapping[str, Any] | str | os.PathLike[str]

_LONGEST = 2**20  # bytes; over a thousand rows of an instance list
_ROW_LABELS = ("class", "list", "source", "line")
_PRINTED = "type_string"  # the key of a printed name
_FILE_LABELS = ("origin", "notes")


def read(source: Source) -> list[Instance]:
    """At least one instance. A string is a file's name unless it has a <, a { or a line break."""
    if isinstance(source, Mapping):
        return _from_document(source)
    if isinstance(source, str) and re.search(r"[<{\n]|^\s*$|\bGemmXdlSplitKCShuffle_\w{1,99}$", source[:_LONGEST]):
        return _from_text(source)
    if not isinstance(source, str | os.PathLike):
        raise ScheduleError(f"a CK instance is a dict, text or a path, not a {type(source).__name__}.")
    try:
        with open(source, "rb") as file:
            return read_file(file)
    except (OSError, ValueError) as error:
        raise ScheduleError(
            f"cannot read the file {brief.repr(os.fspath(source))}: {getattr(error, 'strerror', error)}. "
            "Give a file's name, JSON, or a C++ instance."
        ) from None


def read_one(source: Source) -> Instance:
    first, *others = read(source)
    if others:
        raise ScheduleError(
            f"there are {1 + len(others)} instances ({first.place}, {others[0].place}{', ...' * (len(others) > 1)}), "
            "and a schedule comes from one. Pass one at a time."
        )
    return first


def read_file(file: IO[bytes]) -> list[Instance]:
    data = file.read(_LONGEST + 1)
    _check_length(len(data))
    return _from_text(data.decode(json.detect_encoding(data), errors="replace"))


def _check_length(length: int) -> None:
    if length > _LONGEST:
        raise ScheduleError(f"the input is longer than the limit of {_LONGEST} bytes. Pass only the instances.")


def _from_text(text: str) -> list[Instance]:
    _check_length(len(text))
    text = cpp.without_comments(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    text = re.sub(r"(?m)^```.*", "", text)  # Markdown's fences
    cpp.refuse_placeholders(text)
    if not text.lstrip().startswith(("{", "[")):
        return _from_printed(text) or _from_cpp(text)
    try:
        return _from_document(json.loads(text, object_pairs_hook=_without_repeats))
    except (ValueError, RecursionError) as error:
        if instances := _from_printed(text):  # a log's lines may start with a bracket too
            return instances
        raise ScheduleError(f"the instance is not valid JSON: {error}.") from None


def _from_printed(text: str, more: Mapping[str, Any] = {}) -> list[Instance]:
    """`more` has parameters that a name does not give, such as the types."""
    instances = []
    for name in printed.find(text):
        with _at(place := f"line {name.line}"):
            implied = {} if "ADataType" in more else printed.types_implied(name)
            _check_own(name.device_class, more)
            found = instantiate(name.device_class, implied | name.parameters | dict(more))
            assumed = (*implied, *found.assumed)
            instances.append(replace(found, assumed=assumed, place=place, printed=name.text, partition=name.partition))
    return instances


def _from_cpp(text: str) -> list[Instance]:
    instances = []
    for use in cpp.uses(text, BY_NAME):
        device_class, place = BY_NAME[use.name], f"line {use.line}"
        names, least = device_class.parameters, len(device_class.leading) + len(TUNING)
        with _at(place):
            if not least <= len(use.arguments) <= len(names):
                raise ScheduleError(
                    f"{use.name} has {len(use.arguments)} arguments; it takes {least} to {len(names)}. "
                    "Look for one that was dropped or added."
                )
            given = {
                name: value
                for name, value in zip(names, use.arguments, strict=False)
                if name in TUNING or not (isinstance(value, str) and value in LEFT_OPEN)
            }
            instances.append(replace(instantiate(device_class, given), place=place))
    if not instances:
        other = re.search(r"\b(Device\w{1,100})\s*<", text)
        found = f"{other[1]} is not a class that ck_mlir reads" if other else "the text holds no CK instance"
        raise ScheduleError(
            f"{found}. Give JSON, an XDL instance's printed name, or one of {', '.join(BY_NAME)} with its template "
            "arguments."
        )
    return instances


def _from_document(document: Any) -> list[Instance]:
    """One instance's parameters, a list of those, or such lists under their classes' short names."""
    if isinstance(document, list):
        sections = {"": [{_PRINTED: row} if isinstance(row, str) else row for row in document]}
    elif BY_KEY.keys() & document.keys():
        sections = {key: rows for key, rows in document.items() if key not in _FILE_LABELS}
    else:
        return [_from_names(document)]
    instances = []
    for key, rows in sections.items():
        if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
            raise ScheduleError(f"{brief.repr(key or rows)} must be a list with an object for each instance.")
        for number, row in enumerate(rows):
            with _at(place := f"{key}[{number}]"):
                instances.append(replace(_from_names({"class": key or None, **row}), place=place))
    if not instances:
        raise ScheduleError("the list holds no instance. Give at least one.")
    return instances


def _from_names(named: Mapping[str, Any]) -> Instance:
    labels = {key: named[key] for key in _ROW_LABELS if named.get(key) is not None}
    pairs = [(SYNONYMS.get(key, key), value) for key, value in named.items() if key not in (*_ROW_LABELS, _PRINTED)]
    if unknown := [key for key, _ in pairs if key not in PARAMETERS]:
        raise ScheduleError(" ".join(map(_unknown, unknown[:5])))
    given = {name: _plain(value) for name, value in _without_repeats(pairs).items()}
    if _PRINTED in named:
        _check_length(len(text := str(named[_PRINTED])))
        if len(found := _from_printed(text, given)) != 1:
            raise ScheduleError(f"{_PRINTED} is {brief.repr(text)}; it must be one XDL instance's printed name.")
        return replace(found[0], labels=labels)
    _check_own(device_class := _class_of(given, labels), given)
    return replace(instantiate(device_class, given), labels=labels)


def _check_own(device_class: DeviceClass, given: Mapping[str, Any]) -> None:
    if foreign := [name for name in given if name not in device_class.parameters]:
        raise ScheduleError(f'{device_class.name} has no {" or ".join(foreign)}. Leave that out, or change "class".')


def _plain(value: Any, is_entry: bool = False) -> Any:
    if isinstance(value, str):
        _check_length(len(value))
        return cpp.value(value)
    if isinstance(value, float) and value.is_integer():  # as a data frame's columns with gaps hold them
        return int(value)
    return tuple(_plain(x, True) for x in value) if isinstance(value, list | tuple) and not is_entry else value


def _class_of(given: Mapping[str, Any], labels: Mapping[str, Any]) -> DeviceClass:
    if "class" in labels:
        name = str(labels["class"]).rpartition("::")[2]
        if found := (BY_NAME | BY_KEY).get(name):
            return found
        raise ScheduleError(f"the class {brief.repr(name)} is not known. Use one of {', '.join(BY_KEY | BY_NAME)}.")
    # Stream-K has the parameters of the universal GEMM, so only its list's name can tell them apart.
    is_stream_k = "streamk" in str(labels.get("list", "")).lower()
    is_conv = given.get("ALayout", "Row") not in ("Row", "Col", "RowMajor", "ColumnMajor")
    candidates = (x for x in CLASSES if x.is_stream_k == is_stream_k and (x.is_conv or not is_conv or is_stream_k))
    return min(candidates, key=lambda device_class: len(given.keys() - device_class.parameters))


def _unknown(key: Any) -> str:
    close = difflib.get_close_matches(str(key)[:100], [*PARAMETERS, *SYNONYMS], n=1)
    remedy = f"Did you mean {close[0]}?" if close else "Use the names in CK's template, such as MPerBlock."
    return f"{brief.repr(key)} is not a parameter of a CK instance. {remedy}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ScheduleError(f"{brief.repr(key)} is given {count} times. Keep one.")
    return dict(pairs)


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ScheduleError as error:
        raise ScheduleError(f"{place}: {error}") from None
