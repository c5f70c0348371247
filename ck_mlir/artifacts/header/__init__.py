"""A kernel as a C header, which launches it with no Python and no IREE."""

from ck_mlir.artifacts.header.writer import is_written_by_us, write

__all__ = ["is_written_by_us", "write"]
