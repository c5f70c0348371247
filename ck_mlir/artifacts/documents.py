"""The JSON files that outlive a process. Each names its format and version, and has a checksum."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ck_mlir.errors import Error
from ck_mlir.files import replace_file

_LARGEST = 2**24  # bytes


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    remedy: str  # for a file that is refused

    def write(self, path: Path, body: Mapping[str, Any]) -> None:
        """Raises OSError."""
        document = {"format": self.name, "version": self.version, **body}
        replace_file(path, f"{_layout({**document, 'sha256': _checksum(document)})}\n".encode())

    @contextmanager
    def reading(self, path: Path) -> Iterator[dict[str, Any]]:
        """The file's contents. Whatever the block finds missing or mistyped in them is reported as damage."""
        try:
            with path.open("rb") as file:
                content = file.read(_LARGEST + 1)
            if len(content) > _LARGEST:
                raise self.refusal(path, f"is longer than the limit of {_LARGEST} bytes")
            document = json.loads(content)
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}. {self.remedy}") from None
        except (ValueError, RecursionError):
            raise self.refusal(path, "is damaged: it is not JSON") from None
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise self.refusal(path, f"is not a {self.name} file")
        version = document.get("version")
        if isinstance(version, int) and version > self.version:
            raise Error(
                f"{path} has version {version} of its format, and this ck_mlir reads up to version {self.version}. "
                "Upgrade ck-mlir."
            )
        if document.pop("sha256", None) != _checksum(document):
            raise self.refusal(path, "is damaged: its checksum does not match")
        try:
            yield document
        except (AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError) as error:
            raise self.refusal(path, f"is damaged ({type(error).__name__}: {error})") from None

    def refusal(self, path: Path, problem: str) -> Error:
        return Error(f"{path} {problem}. {self.remedy}")


def _checksum(document: Mapping[str, Any]) -> str:
    """Of the values, so that it survives new line ends and indentation."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _layout(value: Any, margin: str = "") -> str:
    """JSON with one line for each value that is short enough."""
    line, inner = json.dumps(value), margin + "  "
    if len(margin + line) <= 110 or not isinstance(value, dict | list):
        return line
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
    else:
        items = [_layout(item, inner) for item in value]
    return line[0] + ",".join(f"\n{inner}{item}" for item in items) + f"\n{margin}{line[-1]}"
