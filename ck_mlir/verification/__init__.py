"""Checking a kernel against numpy."""

from ck_mlir.verification.verifier import verify

__all__ = ["verify"]
