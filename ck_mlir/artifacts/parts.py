"""What a compiled kernel and a loaded one both consist of."""

from __future__ import annotations

from typing import NamedTuple

from ck_mlir.compiler import Binary
from ck_mlir.pipelines.program import Program

FROM_TEXT = "from MLIR"  # the title of a kernel that never had an op


class Parts(NamedTuple):
    """All that a kernel needs to run and to describe itself."""

    linalg: str
    program: Program
    binary: Binary
    title: str
    in_place: frozenset[str]  # the inputs that may be the very memory of an output

    @property
    def may_read_outputs(self) -> bool:
        """Whether an output's old contents matter.

        Hand-written linalg may read some elements or leave them alone, and a grouped GEMM by offsets leaves alone
        the rows after its last group.
        """
        return self.title.startswith((FROM_TEXT, "RaggedGemm("))
