"""One kernel launch: sets up arguments and registers as the HSA ABI says, and runs the grid in batches."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ck_mlir.emulator.faults import Fault
from ck_mlir.emulator.lds import Lds
from ck_mlir.emulator.memory import GlobalMemory, extent
from ck_mlir.emulator.program import Program
from ck_mlir.emulator.report import Dim3, LaunchReport, Options, Tally
from ck_mlir.emulator.scheduler import Scheduler
from ck_mlir.emulator.syntax import TTMP
from ck_mlir.emulator.waves import Waves, pack_lanes
from ck_mlir.errors import EmulatorFault

# Enough to hide Python's cost per instruction, and few enough to keep registers in the CPU's cache.
_LANES_PER_BATCH = 8192
# With preloaded arguments, the hardware skips a prologue that loads them for older firmware.
_PRELOAD_PROLOGUE_BYTES = 256
_MOST_WORK_ITEMS = 2**32 - 1  # The dispatch packet counts each axis in threads, in 32 bits.
_MOST_PACKED_IDS = 2**16  # Where a workgroup's y and z share one register.
_SIMDS = 4  # That share a workgroup's waves.
_SWIZZLED = 1 << 31  # In the second word of a buffer descriptor. Only scratch is swizzled.


class Dispatch:
    """A kernel with its grid and arguments."""

    def __init__(
        self,
        program: Program,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[bytes],
        dynamic_lds_bytes: int = 0,
    ) -> None:
        self._program = program
        self._kernel = program.kernel
        self._grid = _dim3(grid)
        self._block = _dim3(block)
        self._lds_bytes = self._kernel.lds_bytes + dynamic_lds_bytes
        self._waves_per_group = -(-math.prod(self._block) // program.chip.wave_size)
        self._check_limits()
        self._arguments = self._argument_block(arguments, dynamic_lds_bytes)
        self._packet = self._dispatch_packet()

    def run(
        self,
        allocations: Iterable[tuple[int, int]],
        options: Options,
        poll: Callable[[], None] = lambda: None,
    ) -> LaunchReport:
        """Run on the given (address, size) pairs of host memory. `poll` is called often, and may raise."""
        memory = GlobalMemory([*allocations, *map(extent, (self._arguments, self._packet, self._program.image))])
        total = math.prod(self._grid)
        order = np.arange(total) if options.workgroups is None else np.unique(np.array(options.workgroups, int))
        order = order[(order >= 0) & (order < total)]
        if options.shuffle_seed is not None:
            order = np.random.default_rng(options.shuffle_seed).permutation(order)
        tally = Tally()
        step = _LANES_PER_BATCH // (self._waves_per_group * self._program.chip.wave_size)
        with np.errstate(all="ignore"):
            for first in range(0, len(order), step):
                self._run_batch(order[first : first + step], memory, tally, options, poll)
        return LaunchReport(
            name=self._kernel.name,
            grid=self._grid,
            block=self._block,
            opcodes=tally.opcodes,
            mma_counts=tuple(tally.mma_counts[workgroup] for workgroup in range(total)),
            global_bytes_read=tally.global_bytes_read,
            global_bytes_written=tally.global_bytes_written,
            lds_bank_conflicts_by_pc=dict(tally.lds_bank_conflicts),
        )

    def _run_batch(
        self,
        workgroups: np.ndarray,
        memory: GlobalMemory,
        tally: Tally,
        options: Options,
        poll: Callable[[], None],
    ) -> None:
        waves = Waves(
            chip=self._program.chip,
            count=len(workgroups) * self._waves_per_group,
            register_counts=self._program.register_counts,
            memory=memory,
            lds=Lds(self._program.chip, self._lds_bytes, len(workgroups), self._waves_per_group),
            scratch_bytes=self._kernel.scratch_bytes,
            image_address=self._program.image.ctypes.data,
            tally=tally,
            checks=options.checks,
        )
        waves.flushing = (1 << waves.count) - 1 if self._program.starts_flushing else 0
        self._start_scalar_registers(waves, workgroups)
        self._start_vector_registers(waves)
        entry = self._kernel.address + (_PRELOAD_PROLOGUE_BYTES if self._preloaded() else 0)
        try:
            Scheduler(self._program, waves, workgroups.tolist(), entry).run(options.max_instructions, poll)
        except Fault as fault:
            group, wave = divmod(fault.wave, self._waves_per_group)
            position = tuple(int(index) for index in self._position(workgroups[group]))
            raise EmulatorFault(
                f"{self._kernel.name}: {waves.instruction}, workgroup {position}, wave {wave}: {fault}."
            ) from None

    def _check_limits(self) -> None:
        kernel, chip = self._kernel, self._program.chip
        if self._lds_bytes > chip.lds_bytes:
            raise EmulatorFault(
                f"{kernel.name} needs {self._lds_bytes} bytes of LDS; {chip.name} has {chip.lds_bytes}."
            )
        if (needed := -(-self._waves_per_group // _SIMDS) * kernel.vgprs) > chip.registers:
            raise EmulatorFault(
                f"a workgroup of {kernel.name} needs {needed} registers per lane of a SIMD; "
                f"{chip.name} has {chip.registers}."
            )
        for axis, count, size in zip("xyz", self._grid, self._block, strict=True):
            if count == 0 or count * size > _MOST_WORK_ITEMS:
                raise EmulatorFault(
                    f"{kernel.name} is launched with {count} workgroups of {size} threads along {axis}; "
                    f"HIP takes 1 to {_MOST_WORK_ITEMS} threads along each axis."
                )
        if chip.ids_in_ttmp and max(self._grid[1:]) > _MOST_PACKED_IDS:
            raise EmulatorFault(
                f"{kernel.name} is launched with a grid of {self._grid}; "
                f"{chip.name} numbers up to {_MOST_PACKED_IDS} workgroups along y and z."
            )
        fits = 0 < math.prod(self._block) <= math.prod(kernel.workgroup_size)
        if not fits or (kernel.fixed_workgroup_size and self._block != kernel.workgroup_size):
            raise EmulatorFault(
                f"{kernel.name} was compiled for workgroups of {kernel.workgroup_size}, not {self._block}."
            )

    def _argument_block(self, arguments: Sequence[bytes], dynamic_lds_bytes: int) -> np.ndarray:
        # The compiler may widen a load of the last arguments, as the runtime pads the block.
        block = bytearray(self._kernel.argument_bytes // 64 * 64 + 128)
        for parameter, data in zip(self._program.parameters, arguments, strict=True):
            block[parameter.offset : parameter.offset + parameter.size] = data
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": dynamic_lds_bytes}
        for axis, count, size in zip("xyz", self._grid, self._block, strict=True):
            hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
        for slot in self._kernel.arguments:
            if slot.kind in hidden:
                block[slot.offset : slot.offset + slot.size] = hidden[slot.kind].to_bytes(slot.size, "little")
        return np.frombuffer(block, np.uint8)

    def _dispatch_packet(self) -> np.ndarray:
        """An hsa_kernel_dispatch_packet_t, in which a kernel can look up the launch's shape."""
        work_items = (count * size for count, size in zip(self._grid, self._block, strict=True))
        fields = (3, *self._block, *work_items, self._kernel.scratch_bytes, self._lds_bytes)
        return np.frombuffer(bytearray(struct.pack("<2x4H2x5I32x", *fields)), np.uint8)

    def _preloaded(self) -> list[int]:
        offset, count = divmod(self._kernel.descriptor.preload, 128)
        return self._arguments.view(np.uint32)[offset : offset + count].tolist()

    def _start_scalar_registers(self, waves: Waves, workgroups: np.ndarray) -> None:
        descriptor = self._kernel.descriptor
        optional = (  # In the order of their bits in the descriptor's properties.
            [0, _SWIZZLED, 0, 0],  # The buffer descriptor of scratch
            _words(self._packet.ctypes.data),
            [0, 0],  # Queue
            _words(self._arguments.ctypes.data),
            [0, 0],  # Dispatch id
            [0, 0],  # Flat scratch
            [self._kernel.scratch_bytes],
        )
        user = [word for bit, words in enumerate(optional) if descriptor.properties >> bit & 1 for word in words]
        for index, word in enumerate(user + self._preloaded()):
            waves.files["s"][index] = word
        x, y, z = position = self._position(workgroups.repeat(self._waves_per_group)[:, None])
        if self._program.chip.ids_in_ttmp:
            wave = np.arange(waves.count)[:, None] % self._waves_per_group
            waves.files["s"][TTMP.index + 7 : TTMP.index + 10] = y | z << 16, wave << 25, x
            return
        system = [position[axis] for axis in range(3) if descriptor.rsrc2 >> 7 + axis & 1]
        if descriptor.rsrc2 & 1:
            system.append(np.zeros(1))  # The wave's offset into scratch, of which each has its own here.
        for index, by_wave in enumerate(system, start=descriptor.rsrc2 >> 1 & 31):
            waves.files["s"][index] = by_wave

    def _start_vector_registers(self, waves: Waves) -> None:
        thread = np.arange(waves.count)[:, None] % self._waves_per_group * waves.size + waves.lane
        width, height, _ = self._block
        x, y, z = thread % width, thread // width % height, thread // (width * height)
        if self._program.chip.packs_workitem_ids:
            waves.files["v"][0] = x | y << 10 | z << 20
        else:
            waves.files["v"][:3] = x, y, z
        enabled = pack_lanes(thread < math.prod(self._block))
        waves.exec[..., 0] = enabled.view(np.uint32).T

    def _position(self, workgroup: np.ndarray) -> tuple[np.ndarray, ...]:
        width, height, _ = self._grid
        return workgroup % width, workgroup // width % height, workgroup // (width * height)


def _dim3(sizes: Sequence[int]) -> Dim3:
    if len(sizes) > 3 or any(size < 0 for size in sizes):
        raise EmulatorFault(f"A grid or block has up to three sizes, none negative; got {tuple(sizes)}.")
    x, y, z = (*sizes, 1, 1, 1)[:3]
    return x, y, z


def _words(address: int) -> list[int]:
    return [address & 0xFFFFFFFF, address >> 32]
