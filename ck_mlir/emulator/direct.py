"""Launches one kernel of an HSACO on numpy arrays, with no HIP runtime in between."""

from collections.abc import Sequence

import numpy as np

from ck_mlir.code_object import Argument
from ck_mlir.emulator.dispatch import Dispatch
from ck_mlir.emulator.memory import extent
from ck_mlir.emulator.program import load_module
from ck_mlir.emulator.report import LaunchReport, Options
from ck_mlir.errors import EmulatorFault

Value = np.ndarray | np.generic | int | float | bytes


def launch(
    hsaco: bytes,
    arguments: Sequence[Value],
    *,
    grid: Sequence[int] = (1,),
    block: Sequence[int] | None = None,
    kernel: str | None = None,
    dynamic_lds_bytes: int = 0,
    buffers: Sequence[np.ndarray] = (),
    options: Options | None = None,
) -> LaunchReport:
    """Run a kernel on the chip that it was compiled for.

    An array is passed by address and changed in place; a scalar or `bytes` is passed by value.
    `buffers` are further arrays that the kernel may reach through addresses stored in memory.
    `block` defaults to the kernel's own, and `kernel` to the only one in the code object.
    """
    program = load_module(hsaco).program(kernel)
    parameters = program.parameters
    if len(arguments) != len(parameters):
        raise EmulatorFault(f"{program.kernel.name} takes {len(parameters)} arguments, not {len(arguments)}.")
    arrays = [value for value in (*arguments, *buffers) if isinstance(value, np.ndarray)]
    if not all(array.flags.forc and array.flags.writeable for array in arrays):
        raise EmulatorFault("A kernel works on arrays in place, so each must be contiguous and writeable.")
    packed = [_pack(value, parameter) for value, parameter in zip(arguments, parameters, strict=True)]
    dispatch = Dispatch(program, grid, block or program.kernel.workgroup_size, packed, dynamic_lds_bytes)
    return dispatch.run([extent(array) for array in arrays], options or Options())


def _pack(value: Value, parameter: Argument) -> bytes:
    if isinstance(value, np.ndarray):
        data = value.ctypes.data.to_bytes(8, "little")
    elif isinstance(value, np.generic):
        data = value.tobytes()
    elif isinstance(value, bytes):
        data = value
    elif isinstance(value, float):
        data = np.array(value, f"f{parameter.size}" if parameter.size in (2, 4) else "f8").tobytes()
    else:
        needed = (value.bit_length() + 7) // 8 if value >= 0 else (~value).bit_length() // 8 + 1
        data = value.to_bytes(max(parameter.size, needed), "little", signed=value < 0)
    if len(data) != parameter.size:
        raise EmulatorFault(
            f"The argument at offset {parameter.offset} has {parameter.size} bytes, "
            f"but this {type(value).__name__} needs {len(data)}."
        )
    return data
