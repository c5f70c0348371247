"""The op that a CK instance computes, at sizes that fill its tiles or that the user gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ck_mlir as ck
from ck_mlir.ck_instances import Instance
from ck_mlir.ck_instances.instance import conv_axes
from ck_mlir.ck_instances.kinds import dtype_of
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.problems import gemms
from ck_mlir.cli.problems.problem import packed, rounded
from ck_mlir.dtypes import accumulator_for
from ck_mlir.ops.base import Op
from ck_mlir.ops.conv_geometry import describe_geometry
from ck_mlir.signature import TensorType
from ck_mlir.targets import Target

_GEMM_SIZE, _IMAGE_SIZE, _BATCH, _CHANNELS = 4096, 16, 32, 256  # before they are rounded up to whole tiles


class _Functor(NamedTuple):
    function: Callable[..., Any] | None
    tensors: int = 0  # how many Ds it takes
    scalars: int = 0


_EPILOGUES = {
    "PassThrough": _Functor(None),
    "Relu": _Functor(ck.relu),
    "FastGelu": _Functor(ck.fast_gelu),
    "Scale": _Functor(lambda c, scale: scale * c, scalars=1),
    "Add": _Functor(lambda c, d: c + d, 1),
    "AddRelu": _Functor(gemms.bias_relu, 1),
    "AddSilu": _Functor(lambda c, d: ck.silu(c + d), 1),
    "AddFastGelu": _Functor(lambda c, d: ck.fast_gelu(c + d), 1),
    "Bilinear": _Functor(gemms.bilinear, 1, scalars=2),
    "AddReluAdd": _Functor(gemms.bias_relu_add, 2),
    "AddAddFastGelu": _Functor(gemms.add_add_fastgelu, 2),
    "AddMultiply": _Functor(gemms.add_multiply, 2),
    "MultiplyAdd": _Functor(lambda c, d0, d1: c * d0 + d1, 2),
}


def default_sizes(instance: Instance) -> dict[str, int]:
    m, n, k = (instance[f"{axis}PerBlock"] for axis in "MNK")
    if not instance.device_class.is_conv:
        return {axis: -(-_GEMM_SIZE // tile) * tile for axis, tile in zip("MNK", (m, n, k), strict=True)}
    taps = 1 if instance["ConvForwardSpecialization"].startswith("Filter1x1") else 3
    batch = math.lcm(_BATCH, m // math.gcd(m, _IMAGE_SIZE ** instance["NDimSpatial"]))
    channels = {"K": -(-_CHANNELS // n) * n, "C": -(-_CHANNELS // k) * k}
    return {"G": 1, "N": batch, **channels, "input": _IMAGE_SIZE, "filter": taps, "stride": 1, "pad": taps // 2}


def op_of(instance: Instance, target: Target, sizes: Mapping[str, int]) -> Op:
    """`sizes` replace some of the default ones. What `left_out` lists is not part of the op."""
    defaults = default_sizes(instance)
    if unknown := sizes.keys() - defaults.keys():
        raise UsageError(f"this instance's problem has no size {min(unknown)}. Use {', '.join(defaults)}.")
    build = _conv if instance.device_class.is_conv else _gemm
    return build(instance, target, defaults | dict(sizes))


def left_out(instance: Instance, target: Target) -> dict[str, str]:
    """The parameters that would state the problem but that `op_of` cannot follow, and why."""
    unknown = [f"{x}ElementwiseOperation" for x in "AB" if instance[f"{x}ElementwiseOperation"] != "PassThrough"]
    if _epilogue(instance) is None:
        unknown += ["CDEElementwiseOperation", "DsLayout", "DsDataType"]
    reasons = dict.fromkeys(unknown, "this C++ functor is not translated, so the kernel is compiled without it")
    accumulator = accumulator_for(*(dtype_of(name, target) for name in instance.compute_types))
    if dtype_of(instance["AccDataType"], target) is not accumulator:
        reasons["AccDataType"] = f"the MFMA sums these types in {accumulator}"
    return reasons


def _epilogue(instance: Instance) -> _Functor | None:
    functor = _EPILOGUES.get(instance["CDEElementwiseOperation"])
    return functor if functor and functor.tensors == len(instance.values.get("DsLayout", ())) else None


def _like(
    op: Any, instance: Instance, target: Target, tensor: Callable[[str, str, str], TensorType], **settings: Any
) -> Op:
    """`tensor` describes A, B or E in a layout and an element type."""
    a, b, e = (tensor(x, instance[f"{x}Layout"], instance[f"{x}DataType"]) for x in "ABE")
    operands = [rounded(x, dtype_of(name, target)) for x, name in zip((a, b), instance.compute_types, strict=True)]
    functor = _epilogue(instance) or _Functor(None)
    ds = [tensor("E", instance["DsLayout"][i], instance["DsDataType"][i]) for i in range(functor.tensors)]
    return op.like(*operands, *ds, *[1.0] * functor.scalars, epilogue=functor.function, out=e, **settings)


def _gemm(instance: Instance, target: Target, sizes: Mapping[str, int]) -> Op:
    def tensor(role: str, layout: str, dtype: str) -> TensorType:
        axes = {"A": "MK", "B": "KN", "E": "MN"}[role]
        return packed(dtype_of(dtype, target), sizes, axes, axes if layout == "Row" else axes[::-1])

    return _like(ck.Gemm, instance, target, tensor)


def _conv(instance: Instance, target: Target, sizes: Mapping[str, int]) -> Op:
    # The op is stated channels last. The instance's layouts are the strides of its tensors.
    axes = {name[0]: letters for name, letters in conv_axes(instance["NDimSpatial"]).items()}
    extents = {**sizes, **dict.fromkeys("DHW", sizes["input"]), **dict.fromkeys("ZYX", sizes["filter"])}
    x_shape, w_shape = ([extents[axis] for axis in axes[role]] for role in "AB")
    windows: dict[str, Any] = {"layout": axes["A"], "stride": sizes["stride"], "padding": sizes["pad"], "dilation": 1}
    geometry = describe_geometry(x_shape=x_shape, w_shape=w_shape, groups=None, **windows)
    outputs = extents | {window.axis: window.outputs for window in geometry.windows}

    def tensor(role: str, layout: str, dtype: str) -> TensorType:
        letters, memory = "GK" if layout == "GK" else axes[role], layout if "G" in layout else f"G{layout}"
        return packed(dtype_of(dtype, target), outputs if role == "E" else extents, letters, memory)

    return _like(ck.Conv, instance, target, tensor, **windows)
