"""What a warm call of a tiny kernel costs the host, as a ratio to IREE's bare invoke. Needs torch and a GPU."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import ck_mlir as ck
import ck_mlir.torch
from ck_mlir.runtime import hal, open_device

Call = Callable[[], object]
ROUNDS, CALLS_PER_ROUND, LEAK_CALLS = 9, 100, 10_000
WATCHED_FOR_LEAKS = ("kernel(a, b)", "split-K kernel", "ck.gemm, bilinear", "kernel of the iree pipeline")


def bare_invoke(kernel: ck.Kernel, *tensors: torch.Tensor) -> Call:
    """The kernel's module called through IREE, with its buffers wrapped and its arguments packed beforehand."""
    device = open_device("auto")
    module, packed = device.load(kernel._binary.vmfb)._load(), hal.ArgumentList(len(tensors))
    for tensor in tensors:
        packed.push_ref(device.borrow(tensor.data_ptr(), tensor.nbytes, tensor)._handle)
    function = module._functions[kernel._program.entries[0].function]
    return lambda: module._context.invoke(function, packed, hal.ArgumentList(0))


def cases() -> dict[str, Call]:
    a, b, d, out = (torch.randn(128, 128, dtype=torch.float16, device="cuda") for _ in range(4))
    op, bias = ck.Gemm.like(a, b), d[0]
    kernel, split, iree = (ck.compile(op, schedule=x) for x in ("split_k=1", "split_k=2", "pipeline=iree"))
    settings, table = argparse.Namespace(alpha=0.5), [0.5]
    experts = a.repeat(8, 2, 1), b.repeat(8, 1, 1)
    routing = torch.rand(128, 2, device="cuda"), torch.randint(8, (128, 2), dtype=torch.int32, device="cuda")
    return {
        "IREE's bare invoke": bare_invoke(kernel, a, b, out),
        "kernel(a, b, out=)": lambda: kernel(a, b, out=out),
        "kernel(a, b)": lambda: kernel(a, b),
        "split-K kernel": lambda: split(a, b, out=out),
        "kernel of the iree pipeline": lambda: iree(a, b, out=out),
        "ck.gemm(a, b, out=)": lambda: ck.gemm(a, b, out=out),
        "ck.gemm, bilinear": lambda: ck.gemm(a, b, d, 0.5, 0.5, epilogue=lambda c, d, x, y: x * c + y * d, out=out),
        "ck.gemm, fast_gelu": lambda: ck.gemm(a, b, d, epilogue=lambda c, d: ck.fast_gelu(c + d), out=out),
        "ck.gemm, reading an attribute": lambda: ck.gemm(a, b, epilogue=lambda c: settings.alpha * c, out=out),
        "ck.gemm, traced each call": lambda: ck.gemm(a, b, epilogue=lambda c: table[0] * c, out=out),
        "ck.moe": lambda: ck.moe(d, *experts, *routing, out=out),
        "torch.mm, then synchronize": lambda: (torch.mm(a, b, out=out), torch.cuda.synchronize()),
        "queued: kernel.enqueue": lambda: kernel.enqueue(a, b, out=out),
        "queued: ck_mlir.torch.linear": lambda: ck_mlir.torch.linear(a, b, bias),
        "queued: torch.mm": lambda: torch.mm(a, b, out=out),
    }


def repeat(call: Call, count: int) -> float:
    """Microseconds per call."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / count


def memory_in_use() -> tuple[int, int]:
    """Bytes on the host and on the GPU."""
    free, total = torch.cuda.mem_get_info()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), total - free


def growth(call: Call) -> list[int]:
    before = memory_in_use()
    repeat(call, LEAK_CALLS)
    return [(new - old) // 1024 for old, new in zip(before, memory_in_use(), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")

    calls = cases()
    # The cases take turns, so that a slow spell of the machine falls on all. The first round compiles.
    _, *rounds = ([repeat(call, CALLS_PER_ROUND) for call in calls.values()] for _ in range(1 + ROUNDS))
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    rows = {name: {"microseconds": us, "ratio": us / times[0]} for name, us in zip(calls, times, strict=True)}
    if not as_json:
        print(f"{torch.cuda.get_device_name():30}{'us':>8}{'ratio':>8}")
        for name, row in rows.items():
            print(f"{name:30}{row['microseconds']:8.1f}{row['ratio']:8.2f}")

    for name in WATCHED_FOR_LEAKS:
        host, gpu = growth(calls[name])
        rows[name] |= {"host_growth_kib": host, "gpu_growth_kib": gpu}
        if not as_json:
            print(f"{LEAK_CALLS} calls of {name} add {host} KiB on the host and {gpu} KiB on the GPU.")
    if as_json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
