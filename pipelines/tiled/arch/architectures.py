"""What each family of chips supplies."""

from __future__ import annotations

from dataclasses import dataclass

from ck_mlir.pipelines.tiled.arch.amd.kernel import AmdKernelBuilder
from ck_mlir.pipelines.tiled.arch.hopper.kernel import HopperKernelBuilder
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.targets import Target


@dataclass(frozen=True)
class Architecture:
    kernel_builder: type[KernelBuilder]


_AMD = Architecture(AmdKernelBuilder)
_ARCHITECTURES = {"cdna": _AMD, "rdna": _AMD, "hopper": Architecture(HopperKernelBuilder)}


def architecture(target: Target) -> Architecture:
    return _ARCHITECTURES[target.family]
