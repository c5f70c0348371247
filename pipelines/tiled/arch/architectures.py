"""What each family of chips supplies."""

from __future__ import annotations

from dataclasses import dataclass

from ck_mlir.pipelines.tiled.arch.amd.direct_copy import DirectCopy
from ck_mlir.pipelines.tiled.arch.amd.kernel import AmdKernelBuilder
from ck_mlir.pipelines.tiled.arch.amd.matrix import Mfma, Wmma
from ck_mlir.pipelines.tiled.arch.block_copy import BlockCopy
from ck_mlir.pipelines.tiled.arch.copy import Copy
from ck_mlir.pipelines.tiled.arch.hopper.copies import AsyncCopy, WgmmaRegisterCopy
from ck_mlir.pipelines.tiled.arch.hopper.kernel import HopperKernelBuilder
from ck_mlir.pipelines.tiled.arch.hopper.matrix import MmaSync
from ck_mlir.pipelines.tiled.arch.matrix import MatrixInstruction
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.targets import Mma, Target


@dataclass(frozen=True)
class Architecture:
    kernel_builder: type[KernelBuilder]
    matrix_instruction: type[MatrixInstruction]
    copies: tuple[type[Copy], ...]  # for a main loop's operands, the best first; the last one serves any


_ARCHITECTURES = {
    "cdna": Architecture(AmdKernelBuilder, Mfma, (DirectCopy, BlockCopy)),
    "rdna": Architecture(AmdKernelBuilder, Wmma, (BlockCopy,)),
    "hopper": Architecture(HopperKernelBuilder, MmaSync, (AsyncCopy, WgmmaRegisterCopy)),
}


def architecture(target: Target) -> Architecture:
    return _ARCHITECTURES[target.family]


def matrix_instruction(target: Target, mma: Mma) -> MatrixInstruction:
    return architecture(target).matrix_instruction(mma, target.wave_size)


def best_copy(target: Target, *operands: TileOperand) -> type[Copy]:
    """The first kind that serves all of these."""
    return next(kind for kind in architecture(target).copies if not any(kind.obstacle(x, target) for x in operands))
