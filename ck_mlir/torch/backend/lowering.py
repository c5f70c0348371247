"""From an ATen graph to a function that launches our kernels, and calls torch for the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ck_mlir.dlpack import device_of_torch
from ck_mlir.errors import DeviceError, OperandError
from ck_mlir.runtime import open_device
from ck_mlir.signature import slowest_first
from ck_mlir.targets import target_of
from ck_mlir.torch import calls
from ck_mlir.torch.backend import layouts, nodes, reports
from ck_mlir.torch.backend.compiling import compile_all
from ck_mlir.torch.backend.division import Division, is_lazy
from ck_mlir.torch.backend.launcher import Launcher
from ck_mlir.torch.backend.ordering import Step, in_order
from ck_mlir.torch.backend.regions import Region
from ck_mlir.torch.backend.rewrites import rewrite


def lower(
    module: GraphModule, device: str, purpose: str, saved: layouts.Saved
) -> tuple[Callable[[list[Any]], Any], reports.GraphReport]:
    """The function takes its arguments in a list, and empties that, so that each is freed after its last use."""
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))  # torch keeps the original
    handed = {copy: x.name for x, copy in copies.items() if purpose == "forward" and x.name in saved.names}
    received = [
        copies[x]
        for x in module.graph.find_nodes(op="placeholder")
        if purpose == "backward" and x.name in saved.channels_last
    ]
    rewrite(graph)
    home = _home(graph)
    opened = open_device(device_of_torch(home) if device == "auto" else device)
    if home.type != "cpu" and opened.name != device_of_torch(home):
        raise DeviceError(
            f"the tensors are on {home}, but the device option is {device!r}. Leave that out, or move them to the CPU."
        )
    for node in graph.find_nodes(op="call_function", target=calls.call):
        node.update_arg(2, opened.name if node.args[2] == "auto" else node.args[2])
    apart: dict[Node, str] = {}
    refused: dict[Node, str] = {}
    while True:
        division = Division(graph, home, apart, refused)
        regions = sorted(division.regions, key=lambda x: x.nodes[-1])
        examples, launchers = layouts.choose(regions, handed, received), []
        failures: dict[Region, BaseException] = {}
        for region in regions:
            try:
                launchers.append(Launcher(region, examples, home, opened.name, target_of(opened)))
            except OperandError as error:
                failures[region] = error
        if not (refusals := failures or compile_all(launchers)):
            break
        for region, refusal in refusals.items():  # its nodes get another chance, each on its own
            own = [x for x in region.nodes if not (is_lazy(x) or nodes.is_item(x))]
            (refused if len(own) == 1 else apart).update(dict.fromkeys(own, reports.first_sentence(refusal)))
    saved.channels_last |= {name for x, name in handed.items() if examples.is_moved(x)}
    steps = in_order(graph, regions, owns_inputs=purpose == "backward")
    lowered, left = _assemble(graph, steps, launchers, [x for x in received if not examples.is_moved(x)])
    function = GraphModule(module, lowered).forward
    kernels = {x.region: x.kernels[0] for x in launchers}
    report = reports.GraphReport(purpose, opened.name, kernels, left, division.reasons, apart)

    def run(arguments: list[Any]) -> Any:
        return function(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run, report


def _home(graph: Graph) -> torch.device:
    """A graph for a GPU may have a few small tensors on the CPU too."""
    devices = [x.device for node in graph.nodes for x in nodes.tensors_of(node)]
    return next((x for x in devices if x.type != "cpu"), torch.device("cpu"))


def _assemble(
    graph: Graph, steps: Sequence[Step], launchers: Sequence[Launcher], misplaced: Sequence[Node]
) -> tuple[Graph, list[Node]]:
    """The new graph, and the nodes of the old one that torch still computes.

    The inputs `misplaced` come in another layout than torch's, and are needed in that.
    """
    lowered, left = Graph(), []
    arguments = lowered.placeholder("arguments")
    inputs = graph.find_nodes(op="placeholder")
    values = {x: lowered.call_function(operator.getitem, (arguments, i)) for i, x in enumerate(inputs)}
    lowered.call_method("clear", (arguments,))
    for x in misplaced:
        values[x] = lowered.call_function(layouts.restored, (values[x], slowest_first(nodes.example(x).stride())))

    def value(node: Node) -> Node:
        if node not in values:
            values[node] = lowered.node_copy(node, value)
            left.append(node)
        return values[node]

    by_region = {x.region: x for x in launchers}
    for step in steps:
        if isinstance(step, Region):
            call = lowered.call_function(by_region[step], tuple(map(value, by_region[step].sources)))
            values |= {x: lowered.call_function(operator.getitem, (call, i)) for i, x in enumerate(step.results)}
        else:
            value(step)
    return lowered, [
        x
        for x in left
        if x.op == "call_function" and not nodes.is_view(x) and not nodes.is_item(x) and nodes.tensors_of(x)
    ]
