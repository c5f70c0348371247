"""The parts of a lowered module that both pipelines share: its target, and its entry functions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.program import widest_grid
from ck_mlir.targets import MAX_THREADS, Target

# IREE has no sm_90 target of its own. PTX 8.6 keeps out the drivers before R565,
# some of which take a stride in `tensormap.replace` to count 16 bytes.
_HOPPER = """[#hal.device.target<"cuda", [#hal.executable.target<"cuda", "cuda-nvptx-fb", {iree_codegen.target_info =
  #iree_gpu.target<arch = "sm_90a", features = "+ptx86", wgp = <compute = fp64|fp32|fp16|int64|int32|int16|int8,
    storage = b64|b32|b16|b8, subgroup = shuffle|arithmetic,
    mma = [<NV_MMA_SYNC_F32_16x8x16_F16>, <NV_MMA_SYNC_F32_16x8x16_BF16>],
    subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024,
    max_workgroup_memory_bytes = 232448, max_workgroup_counts = [2147483647, 65535, 65535]>>}>]> : !hal.device]"""
_AMD = """[#hal.device.target<"hip", [#hal.executable.target<"rocm", "rocm-hsaco-fb", {{abi = "hip", ukernels = "none",
  iree_codegen.target_info = #iree_gpu.target<arch = "{name}", features = "", wgp = <
    compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = shuffle|arithmetic,
    {mmas}subgroup_size_choices = [{wave_size}], max_workgroup_sizes = [1024, 1024, 1024],
    max_thread_count_per_workgroup = 1024, max_workgroup_memory_bytes = {lds_bytes},
    max_workgroup_counts = [{workgroups}, 65535, 65535], max_load_instruction_bits = 128>>}}>]> : !hal.device]"""
# IREE's table lacks these chips, though its LLVM has them. Each is stated in full, with its matrix instructions.
_UNLISTED = {"gfx1102": "mma = [<WMMAR3_F32_16x16x16_F16>, <WMMAR3_F32_16x16x16_BF16>, <WMMAR3_I32_16x16x16_I8>], "}


def select_target(module: ir.Module, target: Target) -> tuple[str, ...]:
    """Prepare `module` for `target`, and return the compiler's flags."""
    flags = ("--iree-input-demote-f64-to-f32=false",)
    if target.family == "hopper":
        module.operation.attributes["hal.device.targets"] = mlir.attribute(_HOPPER)
        return flags
    if target.name in _UNLISTED:
        limit_grids(module, target)
        return flags
    if target.is_amd:
        return (*flags, "--iree-hal-target-device=hip", f"--iree-rocm-target={target}")
    backend = "--iree-hal-local-target-device-backends=llvm-cpu"
    return (*flags, "--iree-hal-target-device=local", backend, "--iree-llvmcpu-target-cpu=host")


def limit_grids(module: ir.Module, target: Target) -> None:
    """Tell IREE of HIP's limit. Its kernels then loop over the tiles of a run-time size that a launch cannot hold."""
    workgroups = widest_grid(target, MAX_THREADS)
    sizes = {"wave_size": target.wave_size, "lds_bytes": target.lds_bytes, "workgroups": workgroups}
    text = _AMD.format(name=target.name, mmas=_UNLISTED.get(target.name, ""), **sizes)
    module.operation.attributes["hal.device.targets"] = mlir.attribute(text)


@contextmanager
def entry_function(name: str, buffers: int, numbers: int) -> Iterator[tuple[list[Value], list[Value]]]:
    """Build the body of an `Entry`'s function, given its buffers and its numbers.

    It returns the buffers, since tools such as iree-run-module can only show what a function returns.
    """
    types = [ir.Type.parse("!hal.buffer")] * buffers + [mlir.integer(64)] * numbers
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, types[:buffers])),
        "iree.abi.stub": ir.UnitAttr.get(),  # no wrapper, and none of its checks on each call
    }
    block = ir.Operation.create("util.func", attributes=attributes, regions=1).regions[0].blocks.append(*types)
    with ir.InsertionPoint(block):
        yield list(block.arguments)[:buffers], list(block.arguments)[buffers:]
        mlir.effect("util.return", *list(block.arguments)[:buffers])
