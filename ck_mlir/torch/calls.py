"""Any eager call of ours as one operator, `torch.ops.ck_mlir.call`, so that it can stand in a compiled graph.

The operator takes the call's tensors, and a name under which all else is kept here. `record` is traced by torch.
"""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ck_mlir.api import graphs
from ck_mlir.api.kernel import Kernel
from ck_mlir.api.specialization import run
from ck_mlir.dtypes import as_dtype
from ck_mlir.launch import fingerprint
from ck_mlir.launch.binding import Given, bind
from ck_mlir.launch.checks import outputs_in
from ck_mlir.ops.gemm import split_groups
from ck_mlir.ops.operands import flatten
from ck_mlir.signature import Signature, TensorType, slowest_first
from ck_mlir.torch import forms
from ck_mlir.torch.registration import define

_REMEMBERED_LAYOUTS = 256
_CAN_TRACE = torch.__version__ >= "2.11"  # this compares versions. With an older one, each call ends the graph.

_Result = tuple[Sequence[Any], Sequence[int], Any]  # a result's shape, its axes from the slowest, and its type


@dataclass
class _Call:
    function: Callable[..., Any]
    form: Any  # of its arguments and options, with a mark for each tensor
    layouts: fingerprint.Memo[list[_Result]] = field(default_factory=lambda: fingerprint.Memo(_REMEMBERED_LAYOUTS))

    def made_on(self, tensors: Sequence[Any], interceptor: Callable[..., Any]) -> Any:
        arguments, options = forms.filled(self.form, iter(tensors))
        token = graphs.interceptor.set(interceptor)
        try:
            return self.function(*arguments, **dict(options))
        finally:
            graphs.interceptor.reset(token)


_calls: dict[str, _Call] = {}
_numbers = itertools.count()


def record(whole: graphs.Whole, arguments: Sequence[Any], options: Mapping[str, Any], formula: Any) -> Any:
    if not _CAN_TRACE:
        return torch.compiler.disable(whole.function)(*arguments, **options)
    tensors: list[Any] = []
    if whole.name == "grouped_gemm":
        arguments = [list(x) if isinstance(x, tuple) else x for x in arguments]
    forms.guard(formula)
    form = forms.form_of((tuple(arguments), tuple(options.items())), tensors)
    is_refused = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
    if is_refused or not tensors or not all(isinstance(x, Tensor) for x in tensors):
        return torch.compiler.disable(whole.function)(*arguments, **options)  # which ends the graph here
    made, out = call(tensors, _keep(forms.keep(whole), form), options.get("device", "auto")), options.get("out")
    outs = [*(out if isinstance(out, tuple | list) else [out]), *[None] * len(made)]
    results = [x if given is None else given.copy_(x) for x, given in zip(made, outs, strict=False)]
    if any(isinstance(x, list) for x in arguments[:2]):  # groups
        return results
    is_one = len(results) == 1 and "reductions" not in options
    return results[0] if is_one else tuple(results)


@torch.compiler.assume_constant_result
def _keep(kept: str, form: Any) -> str:
    """The name is this process's own, so no graph that another one cached can be taken for this."""
    whole = forms.kept[kept]
    _calls[name := f"{whole.name} {next(_numbers)} {_PROCESS}"] = _Call(whole.function, form)
    return name


def _results(own: _Call, tensors: Sequence[Tensor]) -> list[_Result]:
    """With symbolic sizes where the op can leave them to run time. torch is told to guard the others."""
    hinted = [
        [n if isinstance(n, int) else n.node.hint for n in sizes] for x in tensors for sizes in (x.shape, x.stride())
    ]
    types = [
        TensorType(as_dtype(x.dtype), tuple(shape), tuple(strides))
        for x, shape, strides in zip(tensors, hinted[::2], hinted[1::2], strict=True)
    ]
    sources = {id(x): tensor for x, tensor in zip(types, tensors, strict=True)}
    found: list[_Result] = []

    def describe(like: Any, arguments: Sequence[Any], options: Mapping[str, Any], out: Any, *_: Any) -> None:
        op = None if isinstance(like, Kernel) else like(*arguments, out=out, **options)
        signature = op._signature if op else like._program.signature
        general = (x._signature for x, _ in op._generalizations()) if op and not signature.symbols else [signature]
        for *group, given in split_groups([*arguments, out]) if signature.grouped else [[*arguments, out]]:
            inputs = [x for x in flatten(group) if isinstance(x, TensorType)]
            layouts = bind(
                signature, [Given(x, is_on_host=True) if x else None for x in (*inputs, *outputs_in(given, signature))]
            ).layouts
            sizes = [sources[id(x)].shape for x in inputs]
            is_fixed = all(isinstance(n, int) for shape in sizes for n in shape)
            if not (shapes := None if is_fixed else next(filter(None, (_shapes(x, sizes) for x in general)), None)):
                shapes = [list(x.shape) for x in layouts[len(inputs) :]]
                for x in tensors:
                    list(map(guard_scalar, x.shape))
            for shape, x in zip(shapes, layouts[len(inputs) :], strict=True):
                found.append((shape, slowest_first(x.strides_at({})), x.dtype))

    own.made_on(types, describe)
    return found


def _shapes(signature: Signature, shapes: Sequence[Sequence[Any]]) -> list[list[Any]] | None:
    """Of the results, if the signature names every symbolic size of the inputs."""
    inputs = [p.tensor for p in signature.inputs if isinstance(p.type, TensorType)]
    pairs = [pair for own, x in zip(inputs, shapes, strict=True) for pair in zip(own.shape, x, strict=True)]
    if any(isinstance(name, int) and not isinstance(n, int) for name, n in pairs):
        return None
    sizes = signature.completed({name: n for name, n in pairs if isinstance(name, str)})
    return [[sizes[n] if isinstance(n, str) else n for n in p.tensor.shape] for p in signature.outputs]


def _empty(layouts: Sequence[_Result], device: torch.device) -> list[Tensor]:
    return [
        torch.empty_permuted(shape, list(order), dtype=getattr(torch, dtype.numpy.name), device=device)
        for shape, order, dtype in layouts
    ]


def _twin(tensors: Sequence[Tensor], name: str, device: str) -> list[Tensor]:
    return _empty(_results(_calls[name], tensors), tensors[0].device)


def _kernel(tensors: Sequence[Tensor], name: str, device: str) -> list[Tensor]:
    own, tensors = _calls[name], tuple(x.detach() if x.requires_grad else x for x in tensors)
    key = fingerprint.of_argument(tensors)
    results = _empty(own.layouts.get(key) or own.layouts.remember(key, _results(own, tensors)), tensors[0].device)

    def launch(like: Any, arguments: Any, options: Any, out: Any, _: str, schedule: Any) -> None:
        for result, given in zip(results, out if isinstance(out, tuple | list) else [out], strict=False):
            if given is not None:  # which may be added to, or only partly written
                result.copy_(given)
        outs: Any = results  # as groups take them
        if not isinstance(arguments[0], list):
            outs = tuple(results) if len(results) > 1 else results[0]
        graphs.interceptor.set(None)
        if isinstance(like, Kernel):
            like._run(arguments, outs, device, wait=False)
        else:
            run(like, arguments, options, outs, device, schedule, wait=False)

    own.made_on(tensors, launch)
    return results


_PROCESS = uuid.uuid4().hex[:8]
call = define("call", "(Tensor[] tensors, str name, str device) -> Tensor[]", _kernel, _twin)
