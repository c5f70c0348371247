"""Finding the K loop in an AMD kernel's machine code, and counting what is in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ck_mlir.code_object import read_code_object

if TYPE_CHECKING:
    from ck_mlir.emulator import Instruction

Edges = Mapping[int, Sequence[int]]  # from each block, by its address, to its neighbours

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
_ARITHMETIC = {"VALU", "AGPR move", "scalar", "wait"}
_NEVER_FALL_THROUGH = ("s_branch", "s_endpgm", "s_setpc_b64")


def main_loop(hsaco: bytes, symbol: str) -> list[Instruction]:
    """Every block of the innermost loop with the most MFMAs, wherever the compiler has placed it.

    The list is empty if no loop has any, as when K takes one step. Raises DeviceError without the disassembler.
    """
    return find_main_loop(instructions_of(hsaco, symbol))


def instructions_of(hsaco: bytes, symbol: str) -> Sequence[Instruction]:
    from ck_mlir.emulator.disassembler import disassemble_kernel

    code_object = read_code_object(hsaco)
    return disassemble_kernel(code_object.kernels[symbol], code_object.chip)


def find_main_loop(instructions: Sequence[Instruction]) -> list[Instruction]:
    blocks = _blocks(instructions)
    mfmas = {start: mix(block)["MFMA"] for start, block in blocks.items()}
    loops = [loop for loop in _loops(blocks) if any(mfmas[start] for start in loop)]
    innermost = [loop for loop in loops if not any(other < loop for other in loops)]

    def heat(loop: set[int]) -> tuple[int, int]:
        """Of two copies of a loop, the longer is the one that masks the edges."""
        return sum(mfmas[start] for start in loop), -sum(len(blocks[start]) for start in loop)

    return [x for start in sorted(max(innermost, key=heat, default=set())) for x in blocks[start]]


def hot_path(loop: Sequence[Instruction]) -> list[Instruction]:
    """The loop without the arithmetic that whole waves can branch around, as they do around attention's masking."""
    blocks = _blocks(loop)
    successors = _successors(blocks)
    needed = {start for start, block in blocks.items() if not mix(block).keys() <= _ARITHMETIC}
    # A branch on the execution mask is only taken when no lane at all has work.
    needed |= {x for start, block in blocks.items() if "exec" in block[-1].mnemonic for x in successors[start]}
    kept = set(blocks)
    for start in sorted(blocks.keys() - needed, key=lambda start: -len(blocks[start])):
        if needed <= (rest := _cycle_through(min(needed), successors, kept - {start})):
            kept = rest
    return [x for start in sorted(kept) for x in blocks[start]]


def mix(instructions: Iterable[Instruction]) -> Counter[str]:
    """How many instructions there are of each kind, in a fixed order."""
    counts = Counter(next(kind for kind in _KINDS if x.mnemonic.startswith(_KINDS[kind])) for x in instructions)
    return Counter({kind: counts[kind] for kind in _KINDS if kind in counts})


def _blocks(instructions: Sequence[Instruction]) -> dict[int, list[Instruction]]:
    starts = {x.target for x in instructions}
    starts |= {x.address + x.size for x in instructions if x.target is not None or x.mnemonic in _NEVER_FALL_THROUGH}
    starts |= {x.address for x in instructions} - {x.address + x.size for x in instructions}  # after a gap
    blocks: dict[int, list[Instruction]] = {}
    for instruction in instructions:
        if instruction.address in starts:
            block = blocks[instruction.address] = []
        block.append(instruction)
    return blocks


def _successors(blocks: Mapping[int, Sequence[Instruction]]) -> Edges:
    successors = {}
    for start, (*_, last) in blocks.items():
        following = None if last.mnemonic in _NEVER_FALL_THROUGH else last.address + last.size
        successors[start] = [x for x in (last.target, following) if x is not None and x in blocks]
    return successors


def _cycle_through(block: int, successors: Edges, allowed: set[int]) -> set[int]:
    """The allowed blocks that lie on a way from `block` back to itself."""
    forward = {start: [x for x in successors[start] if x in allowed] for start in allowed}
    backward = {start: [x for x in allowed if start in forward[x]] for start in allowed}
    return _reach(forward, forward[block]) & _reach(backward, backward[block])


def _loops(blocks: Mapping[int, Sequence[Instruction]]) -> Iterator[set[int]]:
    """The natural loops: a header, and the blocks that lead back to it and cannot be reached without it."""
    successors = _successors(blocks)
    entry = min(blocks)
    live = _reach(successors, [entry])
    predecessors = {start: [x for x in live if start in successors[x]] for start in live}
    for header in live:
        outside = _reach(successors, [entry], avoiding=header)
        if latches := [x for x in predecessors[header] if x not in outside]:
            yield {header} | _reach(predecessors, latches, avoiding=header)


def _reach(graph: Edges, starts: Iterable[int], avoiding: int | None = None) -> set[int]:
    seen, pending = set(), list(starts)
    while pending:
        if (block := pending.pop()) != avoiding and block not in seen:
            seen.add(block)
            pending += graph[block]
    return seen
