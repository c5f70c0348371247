"""What was fused into which kernel, and what stayed with torch and why."""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.fx import Node

from ck_mlir.api.kernel import Kernel
from ck_mlir.torch import calls
from ck_mlir.torch.backend import nodes
from ck_mlir.torch.backend.division import is_lazy
from ck_mlir.torch.backend.regions import Region

_REMEMBERED_GRAPHS = 256
# Operators that a user of this back end expects it to take.
_EXPECTED = re.compile(
    r"(^|_)(add|badd|addb|b)?mm(_|$)|matmul|conv(?!ert)|attention|norm(?!al)|pool|softmax|rnn|lstm|gru|transformer"
)

_graphs: collections.deque[GraphReport] = collections.deque(maxlen=_REMEMBERED_GRAPHS)


def report(clear: bool = False) -> str:
    """For each graph that the back end has compiled: what its kernels fuse, and what stays with torch and why.

    With `clear`, the next report starts after these.
    """
    text = "\n\n".join(map(str, _graphs))
    if clear:
        _graphs.clear()
    return text


def first_sentence(error: BaseException) -> str:
    return re.split(r"\.\s|\n", str(error))[0].rstrip(".")


class GraphReport:
    def __init__(
        self,
        purpose: str,
        device: str,
        kernels: Mapping[Region, Kernel],
        left: Sequence[Node],
        reasons: Mapping[Node, str],
        apart: Mapping[Node, str],
    ) -> None:
        """`left` are the nodes that torch computes, and `apart` those whose fused kernel was refused."""
        direct, left = [x for x in left if x.target is calls.call], [x for x in left if x.target is not calls.call]
        self._title = (
            f"{purpose} graph on {device}: {len(kernels) + len(direct)} calls to ck_mlir, {len(left)} left to torch"
        )
        self._calls = _counted(_call(region, kernel) for region, kernel in kernels.items())
        self._calls.update(f"ck.{x.args[1].split()[0]}, as it was called" for x in direct)
        self._left = _counted(f"{_name(x)}: {reasons.get(x, 'it is a constant')}" for x in left)
        self._unexpected = dict.fromkeys(
            f"{_name(x)} stays with torch: {reasons.get(x)}"
            for x in left
            if (_EXPECTED.search(_name(x)) and reasons.get(x) != "a tensor is empty")
            or isinstance(x.target, torch._ops.HigherOrderOperator)
        )
        self._apart = _counted(apart[x] for x in apart if x not in left)

    def publish(self, is_printed: bool) -> None:
        _graphs.append(self)
        if is_printed:
            print(self)
        for line in self._unexpected:
            warnings.warn(f"ck_mlir: {line}. See ck_mlir.torch.report().", stacklevel=2)

    def __str__(self) -> str:
        parts = {
            self._title: self._calls,
            "left to torch": self._left,
            "not fused, since one kernel for them was refused": self._apart,
        }
        listed = (
            [title, *(f"{count:5}x {line}" for line, count in lines.items())]
            for title, lines in parts.items()
            if lines or title is self._title
        )
        return "\n".join(line for lines in listed for line in lines)


def _counted(lines: Iterable[str]) -> collections.Counter[str]:
    """torch gives each layer's cache a symbol of its own, which would keep equal lines apart."""
    return collections.Counter(re.sub(r"\bs\d+\b", "?", x) for x in lines)


def _name(node: Node) -> str:
    return getattr(node.target, "_opname", None) or nodes.name_of(node)


def _call(region: Region, kernel: Kernel) -> str:
    names = dict.fromkeys(nodes.name_of(x).strip("_") for x in region.nodes if not (is_lazy(x) or nodes.is_item(x)))
    results = ", ".join(
        f"{str(nodes.value_of(x).dtype).removeprefix('torch.')}[{', '.join(map(str, nodes.shape_of(x)))}]"
        for x in region.results
    )
    is_fallback = kernel.schedule.pipeline == "iree" and kernel.target != "cpu"
    return f"{region.kind}({', '.join(names)}) -> {results}" + f"; {kernel.note}" * is_fallback
