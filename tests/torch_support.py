"""Running a function through the back end of torch.compile, and judging it by torch in float64."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ck_mlir as ck
import ck_mlir.torch
from ck_mlir import dialects
from ck_mlir.dlpack import TensorView
from ck_mlir.dtypes import as_dtype
from ck_mlir.interpreter import interpret
from ck_mlir.ops.operands import as_tensor
from support import is_emulated


def home(device):
    """Where torch's tensors are, for our kernels to run on that device."""
    return "cuda" if device.startswith(("cuda", "hip")) else "cpu"


def compiled(function, device, **options):
    torch.compiler.reset()
    ck_mlir.torch.report(clear=True)
    return torch.compile(function, backend="ck_mlir", options={"device": device}, **{"fullgraph": True, **options})


def left_to_torch():
    """The names of the operators, in the graphs since `compiled`."""
    parts = (graph.partition("\nleft to torch\n")[2] for graph in ck_mlir.torch.report().split("\n\n"))
    return {line.split()[1].rstrip(":") for part in parts for line in part.partition("\nnot fused")[0].splitlines()}


def moved(value, dtype, device="cpu"):
    """A copy of a module or of some tensors, with floats in that type."""
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(home(device), dtype)
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to(home(device), dtype if x.is_floating_point() else None, copy=True), value
    )


def error(result, exact):
    return (result.detach().cpu().double() - exact.detach().cpu()).square().mean().sqrt().item()


def assert_as_exact_as_torch(results, own, exact, factor=2.0):
    """Ours are about as near to the float64 results as torch's `own` are, or as one rounding leaves them."""
    for number, (x, y, z) in enumerate(zip(*map(tree_leaves, (results, own, exact)), strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), number
        if x.is_floating_point():
            roundings = 4 if x.dtype.itemsize > 2 else 0.5  # torch's long sums in f32 are pairwise
            assert error(x, z) <= factor * error(y, z) + roundings * torch.finfo(x.dtype).eps * error(0 * z, z), number
        else:
            assert torch.equal(x, y), number


def calls_on(device):
    """From the third call on, launches are replayed. The emulator's never are, since its tensors are the host's."""
    return range(1 if is_emulated(device) else 3)


def check(function, *tensors, device, dtype=torch.float16, **options):
    """Gives the launches of the compiled function."""
    tensors = moved(tensors, dtype, device)
    with torch.no_grad():
        own, exact = function(*moved(tensors, dtype, device)), function(*moved(tensors, torch.float64))
        ours, kept = compiled(function, device, **options), []  # or a result might find the last one's values
        for _ in calls_on(device):
            with ck.record() as launches, warnings.catch_warnings():
                warnings.filterwarnings("error", "ck_mlir")
                kept.append(ours(*moved(tensors, dtype, device)))
            assert_as_exact_as_torch(kept[-1], own, exact)
    return launches


class Interpreted:
    """Stands in for a kernel where the op is under test, and not its lowering: it interprets the op's linalg."""

    schedule, target, note = ck.Schedule(), "cpu", ""

    def __init__(self, op, *_, **__):
        self._linalg, self._op, self._run = dialects.build(op), op, self

    def takes(self, inputs, outputs, device):
        pairs = zip(self._op._signature.tensors, (x for x in (*inputs, *outputs) if torch.is_tensor(x)), strict=True)
        return all(isinstance(n, str) or n == m for p, x in pairs for n, m in zip(p.tensor.shape, x.shape, strict=True))

    def prepared_for(self, inputs, outputs, device):
        """Like a GPU's prepared call, it is given only addresses, and takes the layouts to be today's."""
        views = [torch.is_tensor(x) and (x.shape, x.stride(), as_dtype(x.dtype)) for x in (*inputs, *outputs)]
        count = len(inputs)

        def launch(operands, example, wait):
            pairs = zip(operands, views, strict=True)
            arrays = [TensorView(x, *view, "cpu", False, None).as_numpy() if view else x for x, view in pairs]
            self(arrays[:count], arrays[count:], device, wait)

        return SimpleNamespace(launch=launch)

    def __call__(self, inputs, outputs, device, wait):
        arrays = [as_tensor(x, "a tensor") if torch.is_tensor(x) else x for x in (*inputs, *outputs)]
        for out, bounds in zip(arrays[len(inputs) :], interpret(self._linalg, arrays), strict=True):
            assert not np.any(bounds.undefined)
            with np.errstate(all="ignore"):
                is_float = as_dtype(out.dtype).is_float
                out[...] = (
                    np.where(bounds.low == bounds.high, bounds.low, bounds.low / 2 + bounds.high / 2)
                    if is_float
                    else bounds.low
                )


def interpreting(monkeypatch):
    monkeypatch.setattr("ck_mlir.torch.backend.launcher.compile_for", Interpreted)
