"""What `torch.compile` calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

from ck_mlir.arguments import as_flag, refuse
from ck_mlir.errors import OperandError
from ck_mlir.torch.backend import decompositions
from ck_mlir.torch.backend.layouts import Saved
from ck_mlir.torch.backend.lowering import lower
from ck_mlir.torch.backend.rewrites import drop_aliases

_DEFAULTS = {"device": "auto", "report": False}


def backend(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode is not None:
        refuse(
            mode,
            "mode",
            "left out, since the modes are Inductor's. For less overhead, capture the call in a torch.cuda.graph",
        )
    if unknown := (options or {}).keys() - _DEFAULTS.keys():
        raise OperandError(
            f"the ck_mlir back end has no option {min(unknown)!r}. It takes {' and '.join(map(repr, _DEFAULTS))}."
        )
    given = {**_DEFAULTS, **(options or {})}
    device, is_printed = given["device"], as_flag(given["report"], "report")
    if not isinstance(device, str):
        refuse(device, "device", 'the name of a device, such as "emulator:gfx942"')

    saved = Saved()

    def compile_graph(purpose: str, graph: GraphModule, _: Any) -> Any:
        with unset_fake_temporarily():
            function, report = lower(graph, device, purpose, saved)
        report.publish(is_printed)
        return function

    compiler = aot_autograd(
        inference_compiler=functools.partial(compile_graph, "inference"),
        fw_compiler=functools.partial(compile_graph, "forward"),
        bw_compiler=functools.partial(compile_graph, "backward"),
        partition_fn=functools.partial(_partition, saved),
        decompositions=decompositions.table(),
        keep_inference_input_mutations=True,
    )
    # torch's own search for common subexpressions takes two calls of `randn_like` for one.
    with decompositions.before_autograd(), config.patch(cse=False):
        return compiler(module, inputs)


def _partition(saved: Saved, joint: GraphModule, inputs: Any, **settings: Any) -> Any:
    """Into the forward and backward graphs, with what is cheap computed again and not saved."""
    drop_aliases(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **settings)
    outputs, visible = forward.graph.find_nodes(op="output")[0].args[0], settings["num_fwd_outputs"]
    saved.names = {x.name for x in outputs[visible:] if x not in outputs[:visible]}
    return forward, backward
