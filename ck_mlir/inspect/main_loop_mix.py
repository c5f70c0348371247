"""Finding the K loop in an AMD kernel's machine code, and counting what is in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ck_mlir.code_object import read_code_object

if TYPE_CHECKING:
    from ck_mlir.emulator import Instruction

Graph = Mapping[int, Sequence[int]]  # from each block, by its address, to its neighbours

# An instruction is of the first kind that has a prefix of its mnemonic.
_KINDS = {
    "MFMA": ("v_mfma", "v_smfmac", "v_wmma"),
    "global load": ("buffer_load", "global_load", "flat_load"),
    "global store": ("buffer_", "global_", "flat_"),
    "scratch": ("scratch_",),
    "LDS read": ("ds_read", "ds_load"),
    "LDS write": ("ds_write", "ds_store"),
    "AGPR move": ("v_accvgpr",),
    "VALU": ("v_",),
    "wait": ("s_wait", "s_nop", "s_delay_alu"),
    "barrier": ("s_barrier",),
    "scalar": ("s_",),
    "other": ("",),
}
_NEVER_FALL_THROUGH = ("s_branch", "s_endpgm", "s_setpc_b64")


def main_loop(hsaco: bytes, symbol: str) -> list[Instruction]:
    """Every block of the innermost loop with the most MFMAs, wherever the compiler has placed it.

    The list is empty if no loop has any, as when K takes one step. Raises DeviceError without the disassembler.
    """
    from ck_mlir.emulator.disassembler import disassemble_kernel

    code_object = read_code_object(hsaco)
    return find_main_loop(disassemble_kernel(code_object.kernels[symbol], code_object.chip))


def find_main_loop(instructions: Sequence[Instruction]) -> list[Instruction]:
    blocks = _blocks(instructions)
    mfmas = {start: mix(block)["MFMA"] for start, block in blocks.items()}
    loops = [loop for loop in _loops(blocks) if any(mfmas[start] for start in loop)]
    innermost = [loop for loop in loops if not any(other < loop for other in loops)]
    busiest = max(innermost, key=lambda loop: sum(mfmas[start] for start in loop), default=set())
    return [instruction for start in sorted(busiest) for instruction in blocks[start]]


def mix(instructions: Iterable[Instruction]) -> Counter[str]:
    """How many instructions there are of each kind, in a fixed order."""
    counts = Counter(next(kind for kind in _KINDS if x.mnemonic.startswith(_KINDS[kind])) for x in instructions)
    return Counter({kind: counts[kind] for kind in _KINDS if kind in counts})


def _blocks(instructions: Sequence[Instruction]) -> dict[int, list[Instruction]]:
    starts = {x.target for x in instructions} | {instructions[0].address}
    starts |= {x.address + x.size for x in instructions if x.target is not None or x.mnemonic in _NEVER_FALL_THROUGH}
    blocks: dict[int, list[Instruction]] = {}
    for instruction in instructions:
        if instruction.address in starts:
            block = blocks[instruction.address] = []
        block.append(instruction)
    return blocks


def _loops(blocks: Mapping[int, Sequence[Instruction]]) -> Iterator[set[int]]:
    """The natural loops: a header, and the blocks that lead back to it and cannot be reached without it."""
    successors = {}
    for start, (*_, last) in blocks.items():
        following = None if last.mnemonic in _NEVER_FALL_THROUGH else last.address + last.size
        successors[start] = [x for x in (last.target, following) if x is not None and x in blocks]
    entry = min(blocks)
    live = _reach(successors, [entry])
    predecessors = {start: [x for x in live if start in successors[x]] for start in live}
    for header in live:
        outside = _reach(successors, [entry], avoiding=header)
        if latches := [x for x in predecessors[header] if x not in outside]:
            yield {header} | _reach(predecessors, latches, avoiding=header)


def _reach(graph: Graph, starts: Iterable[int], avoiding: int | None = None) -> set[int]:
    seen, pending = set(), list(starts)
    while pending:
        if (block := pending.pop()) != avoiding and block not in seen:
            seen.add(block)
            pending += graph[block]
    return seen
