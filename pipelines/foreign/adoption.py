"""The steps that restate a user's text, in order."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ck_mlir import mlir, text_limits
from ck_mlir.pipelines.foreign import equivalents, functions, sizes, spellings, sums

_IREES_OWN = ("iree_linalg_ext.attention",)  # which has a fused kernel there too


class Adopted(NamedTuple):
    linalg: str
    notes: tuple[str, ...] = ()  # on what the kernel does otherwise than the text says


@functools.lru_cache(16)
def adopt(text: str, pipeline: str | None = None) -> Adopted:
    """A text that is in the accepted form already, as an op's own linalg is, comes back as it is."""
    text_limits.check(text)
    linalg, notes = spellings.modernized(text)
    with mlir.context():
        module = mlir.parse(linalg)
        mlir.run_passes(module, "linalg-generalize-named-ops")
        given = str(module)
        function = functions.isolate(module)
        notes += equivalents.substitute(function, kept=_IREES_OWN if pipeline == "iree" else ())
        notes += sums.restate(function)
        notes += sizes.name_all(function)
        restated = str(module)
    return Adopted(linalg if restated == given else restated, tuple(dict.fromkeys(notes)))
