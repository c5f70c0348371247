"""An op's contractions as the `tiled` pipeline sees them, for those who explain or tune its kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ck_mlir import mlir
from ck_mlir.pipelines import tiled
from ck_mlir.pipelines.tiled.graph.gemm import GemmView
from ck_mlir.targets import Target


@contextmanager
def problems_of(linalg: str, target: Target) -> Iterator[list[GemmView]]:
    """They hold MLIR values, so they are only valid inside the block. Raises `Unsupported`."""
    with mlir.context():
        yield tiled.Source(linalg, target).problems
