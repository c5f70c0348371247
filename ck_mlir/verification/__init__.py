"""Checking a kernel against numpy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ck_mlir.api.kernel import Kernel
from ck_mlir.errors import OperandError
from ck_mlir.runtime import list_devices, open_device
from ck_mlir.verification import samples
from ck_mlir.verification.checker import Checker, Verification


def verify(
    kernel: Kernel,
    *arguments: Any,
    device: str = "auto",
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
    reference: Callable[..., Any] | None = None,
) -> Verification:
    """Run `kernel` into poisoned outputs, and compare them with numpy in float64.

    With no `arguments` the inputs are random, and `sizes` sets those left to run time. An AMD kernel runs on
    a GPU of its own kind if there is one, and otherwise on the emulator. A kernel from MLIR text needs a
    `reference`, which is given the inputs in float64.
    """
    if not isinstance(kernel, Kernel):
        raise OperandError(f"ck.verify takes a kernel from ck.compile, not a {type(kernel).__name__}.")
    if (truth := reference or kernel._op) is None:
        raise OperandError(
            "numpy cannot read MLIR. Pass reference=, a function of the inputs, such as lambda a, b: a @ b."
        )
    signature, random = kernel._program.signature, np.random.default_rng(seed)
    if arguments:
        inputs = samples.given_inputs(signature, arguments)
    else:
        inputs = samples.random_inputs(signature, sizes or {}, random)
    return Checker(signature, truth, inputs, random).check(kernel, _device_for(kernel, device))


def _device_for(kernel: Kernel, name: str) -> str:
    if name == "auto":
        present = [x.name for x in list_devices() if x.target == kernel.target]
        name = min(present, key=lambda x: x.startswith("emulator"), default="cuda")
    return open_device(name).name
