"""Compile and check every size in a file of CK's test and benchmark cases.

    python benchmarks/sweep_cases.py CASES.json [--device emulator:gfx942] [--only gemm] [--jobs 2]

The file maps a kind, such as "gemm_splitk" or "resnet50", to a list of sizes under CK's names. On the emulator,
convolutions take one image and problems that would take over some seconds are only compiled. On a GPU
everything runs at full size, and torch computes the reference there.
"""

import argparse
import collections
import json
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.dtypes import f16
from ck_mlir.runtime import open_device
from ck_mlir.signature import TensorType, packed_strides, span

LAYOUTS = {"MK_KN_MN": "RR", "MK_NK_MN": "RC", "KM_KN_MN": "CR", "KM_NK_MN": "CC"}
MOST_EMULATED_FLOP, MOST_EMULATED_ELEMENTS = 2.2e9, 2**25


@dataclass
class Case:
    like: Callable[..., Any]  # takes the inputs and out=
    inputs: list[Any]  # tensor types, or lists of them, or scalars
    out: Any
    flop: float
    in_torch: Callable[..., Any]  # the reference, from the inputs in f32


def matrix(rows: int, columns: int, layout: str, stride: int = -1, batch: int = 0, step: int = -1) -> TensorType:
    lines, length = (rows, columns) if layout == "R" else (columns, rows)
    stride = length if stride < 0 else stride
    strides = (stride, 1) if layout == "R" else (1, stride)
    if batch:
        return TensorType(f16, (batch, rows, columns), (lines * stride if step < 0 else step, *strides))
    return TensorType(f16, (rows, columns), strides)


def gemm_case(kind: str, row: dict[str, Any], layout: str) -> Case:
    m, n, k, batch = row["M"], row["N"], row["K"], row.get("BatchCount", 0)
    a, b, c = (
        matrix(*shape, order, row.get(f"Stride{name}", -1), batch, row.get(f"BatchStride{name}", -1))
        for name, shape, order in zip("ABC", ((m, k), (k, n), (m, n)), f"{layout}R", strict=True)
    )
    flop = 2 * m * n * k * max(batch, 1)
    if kind == "gemm_bilinear":

        def bilinear(c: Any, d: Any, alpha: Any, beta: Any) -> Any:
            return alpha * c + beta * d

        inputs = [a, b, matrix(m, n, "R", row["StrideD"]), row["alpha"], row["beta"]]
        e = matrix(m, n, "R", row["StrideE"])
        return Case(_with(ck.Gemm, epilogue=bilinear), inputs, e, flop, lambda a, b, *rest: bilinear(a @ b, *rest))
    return Case((ck.GemmReduce if kind == "gemm_reduce" else ck.Gemm).like, [a, b], c, flop, lambda a, b: a @ b)


def grouped_case(row: dict[str, Any], layout: str) -> Case:
    keys = ("M", "N", "K", "StrideA", "StrideB", "StrideC")
    rows = [{key: row[f"{key}s"][i] for key in keys if f"{key}s" in row} for i in range(len(row["Ms"]))]
    groups = [gemm_case("gemm", group, layout) for group in rows]
    inputs = [[group.inputs[side] for group in groups] for side in (0, 1)]
    flop, outs = sum(group.flop for group in groups), [group.out for group in groups]
    return Case(ck.GroupedGemm.like, inputs, outs, flop, lambda a, b: [x @ y for x, y in zip(a, b, strict=True)])


def conv_case(kind: str, row: dict[str, Any], images: int) -> Case:
    """Tensors are channels last, under torch's names for the axes."""
    rank, groups = row["ndim"], row["G"]

    def tensor(*shape: int) -> TensorType:
        return TensorType(f16, shape, packed_strides(shape, [0, *range(2, rank + 2), 1]))

    x, y = tensor(images, groups * row["C"], *row["input"]), tensor(images, groups * row["K"], *row["output"])
    w, flop = tensor(groups * row["K"], row["C"], *row["filter"]), row["flop"] * images / row["N"]
    padding = list(zip(row["left_pads"], row["right_pads"], strict=True))
    window = {"stride": row["strides"], "dilation": row["dilations"], "groups": groups}
    options = {"layout": "NC" + "DHW"[-rank:], "padding": padding, **window}

    def forward(x: Any, w: Any) -> Any:
        import torch

        functional, sides = torch.nn.functional, [side for pair in reversed(padding) for side in pair]
        parts = x.split(max(2**28 // x[0].numel(), 1))
        return torch.cat(
            [getattr(functional, f"conv{rank}d")(functional.pad(part, sides), w, **window) for part in parts]
        )

    def gradient(unknown: TensorType, dy: Any, function: Callable[[Any], Any]) -> Any:
        leaf = dy.new_zeros(unknown.shape, requires_grad=True)
        function(leaf).backward(dy)
        return leaf.grad

    if kind.endswith("bwd_data"):
        like = _with(ck.ConvBackwardData, input_shape=x.shape, **options)
        return Case(like, [y, w], x, flop, lambda dy, w: gradient(x, dy, lambda x: forward(x, w)))
    if kind.endswith("bwd_weight"):
        like = _with(ck.ConvBackwardWeight, weight_shape=w.shape, **options)
        return Case(like, [x, y], w, flop, lambda x, dy: gradient(w, dy, lambda w: forward(x, w)))
    if "operation" not in row:
        return Case(_with(ck.Conv, **options), [x, w], y, flop, forward)
    inputs = [x, w, TensorType(f16, (y.shape[1],), (1,)), *[y] * row["operation"].endswith("add")]
    like = _with(ck.Conv, epilogue=lambda c, bias, *rest: sum(rest, ck.relu(c + bias)), **options)
    return Case(
        like, inputs, y, flop, lambda x, w, bias, *rest: sum(rest, (forward(x, w) + bias[:, None, None]).relu())
    )


def _with(op: Any, **options: Any) -> Callable[..., Any]:
    return lambda *inputs, out: op.like(*inputs, out=out, **options)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to every tensor in a nest of lists."""
    if isinstance(value, list):
        return [_each(function, item) for item in value]
    return value if isinstance(value, int | float) else function(value)


def check_on_gpu(kernel: Any, case: Case) -> None:
    import torch

    torch.backends.cudnn.allow_tf32 = False

    def random(like: TensorType) -> Any:
        return torch.randn(span(like.shape, like.strides), device="cuda", dtype=torch.half).as_strided(
            like.shape, like.strides
        )

    inputs, out = _each(random, case.inputs), _each(lambda like: random(like).fill_(torch.nan), case.out)
    kernel(*inputs, out=out)
    expected = case.in_torch(*_each(torch.Tensor.float, inputs))
    for result, wanted in zip(out, expected, strict=True) if isinstance(out, list) else [(out, expected)]:
        scale = wanted.square().mean().sqrt().nan_to_num().item()
        torch.testing.assert_close(result.float(), wanted, rtol=2**-10, atol=1e-3 * scale)


def check_on_emulator(kernel: Any, case: Case, device: str) -> None:
    def random(like: TensorType) -> Any:
        storage = np.random.default_rng().standard_normal(span(like.shape, like.strides), np.float32).astype("f2")
        return np.ndarray(like.shape, "f2", storage, 0, [2 * stride for stride in like.strides])

    ck.verify(kernel, *_each(random, case.inputs), device=device)


def run(device: str, kind: str, row: dict[str, Any], layout: str, split_k: int | None) -> str:
    emulated = device.startswith("emulator")
    if "ndim" in row:
        case = conv_case(kind, row, 1 if emulated else row["N"])
    else:
        case = grouped_case(row, layout) if "Ms" in row else gemm_case(kind, row, layout)
    sizes: list[int] = []
    _each(lambda like: sizes.append(span(like.shape, like.strides)), [*case.inputs, case.out])
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):  # a spill, or another pipeline
            kernel = ck.compile(
                case.like(*case.inputs, out=case.out), open_device(device).target, ck.Schedule(split_k=split_k)
            )
        if not emulated:
            check_on_gpu(kernel, case)
        elif case.flop > MOST_EMULATED_FLOP or sum(sizes) > MOST_EMULATED_ELEMENTS:
            return "compiled"
        else:
            check_on_emulator(kernel, case, device)
    except (ck.Error, UserWarning, AssertionError) as error:
        return f"FAILED: {error}"
    finally:
        if not emulated and "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()  # the other workers need the memory
    return "right"


def jobs(cases: dict[str, Any], only: str) -> Iterator[tuple[str, dict[str, Any], str, int | None]]:
    """Rows with no layout, or with several ways to split K, take them in turn."""
    for kind, rows in cases.items():
        if ("gemm" in kind or "conv" in kind or "resnet" in kind) and only in kind + " conv" * ("resnet" in kind):
            for i, row in enumerate(rows):
                splits = row.get("KBatch") or row.get("split_k") or [4 if kind == "gemm_splitk" else None]
                strided = any(row.get(key, -1) != -1 for key in ("StrideA", "StrideAs"))
                layout = LAYOUTS.get(row.get("layout"), "RC" if strided else list(LAYOUTS.values())[i % 4])
                yield kind, row, layout, splits[i % len(splits)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--device", default="emulator:gfx942")
    parser.add_argument("--only", default="", help="the kinds whose names hold this")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    work = list(jobs(json.loads(arguments.cases.read_bytes()), arguments.only))
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for job, future in [(job, pool.submit(run, arguments.device, *job)) for job in work]:
            outcome = future.result()
            counts[job[0]][outcome.partition(":")[0]] += 1
            if outcome.startswith("FAILED"):
                print(*job, outcome, flush=True)
    for kind, count in counts.items():
        print(f"{kind:24} {', '.join(f'{number} {outcome}' for outcome, number in count.items())}")
    return int(any(count["FAILED"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
