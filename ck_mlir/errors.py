"""Every refusal is an `Error`. Its message gives the value, the limit and a remedy."""


class Error(Exception):
    """Something that ck_mlir was asked to do and did not."""


class OperandError(Error):
    """A tensor, scalar or element-wise function does not fit the op."""


class ScheduleError(Error):
    """A schedule does not fit its problem or its chip."""


class CompileError(Error):
    """The MLIR is invalid, or the compiler failed, crashed or ran out of time."""


class DeviceError(Error):
    """A device or target is unknown, missing or unable to run the kernel."""


class EmulatorFault(DeviceError):
    """The emulator refused a kernel, or caught it doing something illegal."""


class VerificationError(Error):
    """A kernel's result differs from numpy's by more than rounding explains."""
