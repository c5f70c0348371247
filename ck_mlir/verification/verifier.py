"""`ck.verify`: which runs a kernel is put through."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ck_mlir.api.kernel import Kernel
from ck_mlir.arguments import as_integer, as_sizes, refuse
from ck_mlir.errors import OperandError, VerificationError
from ck_mlir.runtime import list_devices, open_device
from ck_mlir.verification import samples, variants
from ck_mlir.verification.checker import Checker, Verification
from ck_mlir.verification.linalg import LinalgOracle
from ck_mlir.verification.opaque import FunctionOracle
from ck_mlir.verification.oracle import Data, Inputs, Oracle
from ck_mlir.verification.registry import oracle_for


def verify(
    kernel: Kernel,
    *arguments: Any,
    device: str = "auto",
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
    reference: Callable[..., Any] | None = None,
) -> Verification:
    """Run `kernel` into poisoned outputs, and compare them with numpy in float64.

    The first run is on `arguments`, or else on random inputs, for which `sizes` sets those left to run time.
    Further runs are on data that is chosen to show faults, and on each variant of the kernel. An AMD kernel runs on
    a GPU of its own kind if there is one, and otherwise on the emulator. `reference` is a function that is given the
    inputs in float64, in place of the kernel's op or its MLIR.
    """
    if not isinstance(kernel, Kernel):
        raise OperandError(f"ck.verify takes a kernel from ck.compile, not a {type(kernel).__name__}.")
    if not isinstance(seed, np.random.Generator | np.random.SeedSequence | None):
        seed = as_integer(seed, "seed")
    runs = _Runs(kernel, _oracle(kernel, reference), _device_for(kernel, device), np.random.default_rng(seed))
    try:
        by_sizes = list(runs.all(arguments, as_sizes(sizes), is_op=reference is None and bool(kernel._op)))
    except MemoryError:
        raise OperandError(f"there is not enough memory to verify {kernel!r}. Verify a smaller problem.") from None
    return replace(by_sizes[0], launches=sum((x.launches for x in by_sizes), ()), runs=runs.count)


def _oracle(kernel: Kernel, reference: Callable[..., Any] | None) -> Oracle[Any]:
    if reference is not None:
        if not callable(reference):
            refuse(reference, "reference", "a function of the inputs, such as lambda a, b: a @ b")
        return FunctionOracle(reference, kernel._program.signature)
    return oracle_for(kernel._op) if kernel._op else LinalgOracle(kernel.mlir, kernel._program.signature)


def _device_for(kernel: Kernel, name: str) -> str:
    if isinstance(name, str) and name == "auto":
        present = [x.name for x in list_devices() if x.target == kernel.target]
        name = min(present, key=lambda x: x.startswith("emulator"), default="cuda")
    return open_device(name).name


@dataclass
class _Runs:
    kernel: Kernel
    oracle: Oracle[Any]
    device: str
    random: np.random.Generator
    count: int = 0

    def all(self, arguments: Sequence[Any], sizes: Mapping[str, int], is_op: bool) -> Iterator[Verification]:
        """The first verification at each set of sizes.

        Only an op is known to take any data and any sizes. Other kernels get no data, or sizes, beside the user's.
        """
        signature = self.kernel._program.signature
        if arguments:
            if not (inputs := samples.given_inputs(signature, arguments)):
                raise OperandError("the lists are empty, so there is nothing to verify. Pass at least one group.")
            yield self._check(inputs, (), Data.GIVEN, "")
            if is_op:
                self._at([samples.sizes_of(signature, group) for group in inputs])
        else:
            yield self._at(variants.ragged_sizes(signature, sizes))
        if is_op or not (arguments or sizes):
            whole = self.kernel
            for program, extents in variants.each_variant(whole._program):
                self.kernel = whole if program is whole._program else whole._with_program(program)
                yield self._at(extents)

    def _at(self, extents: Sequence[samples.Extents]) -> Verification:
        drawn = samples.random_inputs(self.kernel._program.signature, extents, self.random)
        inputs = [self.oracle.valid(group, self.random) for group in drawn]
        first = self._check(inputs, extents, Data.RANDOM, "random data")
        for recipe in self.oracle.recipes(inputs[0]):
            self._check([recipe.make(group, self.random) for group in inputs], extents, recipe.data, recipe.name)
        return first

    def _check(
        self, inputs: Sequence[Inputs], extents: Sequence[samples.Extents], data: Data, name: str
    ) -> Verification:
        checker = Checker(self.kernel._program.signature, self.oracle, inputs, self.random, data=data, extents=extents)
        self.count += 1
        try:
            return checker.check(self.kernel, self.device, keep=False)
        except VerificationError as error:
            if not name:
                raise
            where = ", ".join(f"{symbol}={value}" for symbol, value in extents[0].items())
            raise VerificationError(f"{error}. It was run on {name}{f', with {where}' * bool(where)}.") from None
