"""A region's launch, worked out down to addresses. torch takes as long to make a view as the driver to launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ck_mlir.launch.prepared import PreparedCall

Layout = tuple[Sequence[int], Sequence[int], torch.dtype]  # a shape, strides and a type
Operands = Callable[[Sequence[Any], Sequence[Tensor]], Sequence[Any]]  # a kernel's, from the sources and the results


def allocate(layouts: Sequence[Layout], device: torch.device | str) -> list[Tensor]:
    return [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]


class Replay(NamedTuple):
    """It serves any sources that have the same layouts and integers, and checks nothing."""

    call: PreparedCall
    layouts: Sequence[Layout]  # of the results
    home: torch.device
    constants: Sequence[Any]
    # For each operand, which of the sources, results and constants it is. For a tensor, also how many bytes into that.
    places: Sequence[tuple[int, int | None]]

    def __call__(self, sources: Sequence[Any]) -> list[Tensor]:
        results = allocate(self.layouts, self.home)
        known = (*sources, *results, *self.constants)
        operands = [known[i] if start is None else known[i].data_ptr() + start for i, start in self.places]
        self.call.launch(operands, results[0], wait=False)
        return results


def replay_of(
    call: PreparedCall, operands: Operands, sources: Sequence[Any], layouts: Sequence[Layout], home: torch.device
) -> Replay | None:
    """None if an operand is a copy. Stand-ins show where each comes from, since the sources may be one object today."""
    given, results = list(map(_stand_in, sources)), allocate(layouts, "meta")
    numbers = {_identity(x): i for i, x in enumerate((*given, *results))}
    constants: list[Any] = []
    places: list[tuple[int, int | None]] = []
    for operand in operands(given, results):
        number = numbers.get(_identity(operand))
        if isinstance(operand, Tensor):
            if number is None:
                return None
            places.append((number, int(operand.storage_offset()) * operand.element_size()))
        elif number is None:
            places.append((len(given) + len(results) + len(constants), None))
            constants.append(operand)
        else:
            places.append((number, None))
    return Replay(call, layouts, home, constants, places)


class _Real(float):
    """Never the same object as another."""


def _stand_in(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return _Real(x) if isinstance(x, float) else x


def _identity(x: Any) -> int:
    return x.untyped_storage()._cdata if isinstance(x, Tensor) else id(x)
