"""Searching for an op's fastest schedule."""

from ck_mlir.tuning.search import tune

__all__ = ["tune"]
