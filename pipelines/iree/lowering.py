"""The stages of the `iree` pipeline, in order."""

from __future__ import annotations

import re
from collections.abc import Iterator

from iree.compiler import ir

from ck_mlir import declarations, mlir
from ck_mlir.errors import CompileError, ScheduleError
from ck_mlir.pipelines import host, queries
from ck_mlir.pipelines.iree import (
    contraction,
    cpu,
    generics,
    gpu,
    host_scalars,
    loops,
    numerics,
    refusals,
    sequential,
    spec,
    storage,
)
from ck_mlir.pipelines.program import Compiled, Entry, Program, arguments_of
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.signature import ALIGNMENT, Role
from ck_mlir.targets import Target

# IREE would take a copy kernel that reads no input for a constant, and try to run it inside the compiler.
_FLAGS = ("--iree-opt-const-expr-hoisting=false", "--iree-opt-const-eval=false")
_CPU_FLAGS = (
    "--iree-llvmcpu-loop-vectorization",  # for the plain loops, which IREE does not vectorize itself
    "--iree-llvmcpu-slp-vectorization",
    "--iree-llvmcpu-loop-unrolling",
)
_GPU_FLAGS = (
    "--iree-llvmgpu-enable-small-float-emulation",  # for the fp8 types that the chip lacks
    f"--iree-stream-resource-min-offset-alignment={ALIGNMENT}",  # or kernels assume 64
)
# The parts of a spec that IREE repeats, word for word, on a kernel that it has configured with it.
_SETTING = re.compile(r"\b(?:distribution|workgroup|reduction|subgroup|thread|workgroup_size) = \[.*?\]|mma_layout<\w+")


def lower(linalg: str, target: Target, schedule: Schedule) -> Program:
    """Lower any function of tensors. Raises ScheduleError for a field that would have no effect."""
    with mlir.context():
        module = mlir.parse(linalg)
        function = mlir.only_function(module)
        signature, name = declarations.read_signature(function), mlir.symbol_of(function)
        flags = (*host.select_target(module, target), *_FLAGS, *(_CPU_FLAGS if target.family == "cpu" else _GPU_FLAGS))

        mlir.run_passes(module, "linalg-generalize-named-ops,lower-affine")
        sequential.serialize(function)
        refusals.check(function)
        host_scalars.carry_in_tensors(module)
        generics.generalize(module)
        numerics.guard_folds(module)
        host_scalars.lift(module)
        stages = {"generic": str(module)}
        storage.bind(module, signature, name)
        stages["storage"] = str(module)
        applied, notes = _attach_specs(module, target, schedule)
        stages["spec"] = str(module)
        notes += _without_spec(mlir.only_function(module)) if target.family != "cpu" else ()
        loops.outline(module, target)
        stages["copies"] = str(module)
        numerics.expand(module, target)
        stages["numerics"] = str(module)

        if target.family != "cpu" and any(p.role is Role.ACCUMULATE for p in signature):
            notes.append("It accumulates by reading, adding and writing, not atomically.")
    entry = Entry(name, arguments_of(signature))
    return Program(signature, target, applied, stages, flags, (entry,), " ".join(dict.fromkeys(notes)))


def check_applied(program: Program, binary: Compiled) -> None:
    """Raise CompileError if IREE dropped a spec, which it does without a word."""
    if missing := [x for x in _SETTING.findall(program.module) if x not in binary.configured]:
        raise CompileError(f"IREE ignored the schedule {program.schedule}: no kernel has {missing[0]!r}.")
    for shape in re.findall(r"mma_layout<\w+?_(\d+x\d+x\d+)", program.module):
        mnemonic = rf"v_(mfma|wmma)_\w+_{shape}" if program.target.is_amd else r"mma\.sync"
        if not re.search(mnemonic, binary.assembly or ""):
            raise CompileError(f"IREE ignored the schedule {program.schedule}: no kernel has a {shape} instruction.")


def _attach_specs(module: ir.Module, target: Target, schedule: Schedule) -> tuple[Schedule, list[str]]:
    """Lower every contraction. Return the schedule of the first, and what a user should know."""
    operations = contraction.find(mlir.only_function(module))
    _refuse_unused(schedule, target, has_contraction=bool(operations))
    applied: list[Schedule] = []
    notes: list[str] = []
    for op in operations:
        product = contraction.match(op)  # only now, as lowering one replaces an operand of the next
        assert product is not None
        if product.is_empty:
            op.result.replace_all_uses_with(product.c.value)
            continue
        if target.family == "cpu":
            cpu.lower(product)
            continue
        chosen = spec.derive(product, target, schedule)
        if not gpu.fits_one_launch(product, chosen):
            if schedule.block or schedule.waves or schedule.mma:
                raise ScheduleError(
                    f"block={chosen.block} makes more tiles than one launch on {target} may have. "
                    "Use a larger block, or leave the schedule's fields out."
                )
            notes.append("A product has more tiles than one launch may, so it runs as plain loops.")
            continue
        if target.is_amd and None in map(product.static_size, "bmn"):
            host.limit_grids(module, target)
        applied.append(chosen.schedule)
        notes += _remarks(product, chosen)
        (gpu.lower_directly if gpu.is_direct(product, chosen) else gpu.lower_through_panels)(product, chosen)
    if len(set(applied)) > 1:
        notes.append(f"Its products have different schedules: {'; '.join(map(str, dict.fromkeys(applied)))}.")
    return (applied[0] if applied else Schedule(pipeline="iree")), notes


def _remarks(product: contraction.Contraction, chosen: spec.Spec) -> Iterator[str]:
    if chosen.mma is None:
        yield f"It runs off the matrix cores: {spec.why_no_mma(product, chosen.target)}."
    elif chosen.types[:2] != (product.a.dtype, product.b.dtype):
        yield f"It widens {product.a.dtype} times {product.b.dtype} to {chosen.types[0]}, exactly."
    if not gpu.is_direct(product, chosen):
        yield "It copies A and B into panels, and applies the epilogue in a kernel of its own."


def _without_spec(function: mlir.Operation) -> Iterator[str]:
    for op in queries.on_host(function):
        name = op.operation.name
        if name.startswith("iree_linalg_ext.") and name != "iree_linalg_ext.map_store":
            yield f"A {name} has no spec: IREE chooses its tiles, and whether it is on the matrix cores."
        elif (
            name == "linalg.generic" and not queries.is_elementwise(op) and not all(map(queries.is_unused, op.results))
        ):
            yield "Some reductions have no spec: they run as plain loops, off the matrix cores."


def _refuse_unused(schedule: Schedule, target: Target, has_contraction: bool) -> None:
    for name, value in vars(schedule).items():
        if value is None or name == "pipeline" or (name, value) == ("split_k", 1):
            continue
        if target.family == "cpu":
            raise ScheduleError(f"{name}={value!r} has no meaning on the CPU, which takes no schedule. Leave it out.")
        if name not in ("block", "waves", "mma"):
            raise ScheduleError(
                f"{name}={value!r} is beyond the iree pipeline, which takes only block, waves and mma. "
                "Leave it out, or use pipeline='tiled'."
            )
        if not has_contraction:
            raise ScheduleError(f"{name}={value!r} tiles a contraction, and this function has none. Leave it out.")
