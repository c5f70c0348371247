"""Forms of linalg that IREE alone gets wrong, each against a value that is known without the interpreter."""

import math
import re

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import pipelines
from ck_mlir.pipelines import host
from ck_mlir.pipelines.iree import gpu, grids
from ck_mlir.targets import as_target
from programs import judge_text
from support import bf16, f16, f32, random, target_of, wide

IREE = ck.Schedule(pipeline="iree")


def run(text, device, *arguments, **options):
    return ck.compile(text, target_of(device), IREE)(*arguments, device=device, **options)


def test_one_inserted_element_leaves_its_neighbours(cpu_or_gpu):
    text = """!t = tensor<16x16xf32>
        func.func @f(%a: !t, %value: f32) -> !t {
          %zero = arith.constant dense<0.0> : !t
          %square = linalg.matmul ins(%a, %a : !t, !t) outs(%zero : !t) -> !t
          %i = arith.constant 5 : index
          %r = tensor.insert %value into %square[%i, %i] : !t
          return %r : !t }"""
    a = np.rint(random(16, 16, dtype=f32))
    expected = a @ a
    expected[5, 5] = 0.25
    np.testing.assert_array_equal(run(text, cpu_or_gpu, a, 0.25), expected)


def test_an_output_keeps_what_the_function_leaves_alone(cpu_or_gpu):
    text = """func.func @f(%x: tensor<3xi32>, %old: tensor<7xi32> {ck.role = "output"}) -> tensor<7xi32> {
      %r = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (2 * i + 1)>],
                           iterator_types = ["parallel"]} ins(%x : tensor<3xi32>) outs(%old : tensor<7xi32>) {
      ^bb0(%new: i32, %unused: i32):
        linalg.yield %new : i32
      } -> tensor<7xi32>
      return %r : tensor<7xi32> }"""
    out = np.full(8, 9, np.int32)[1:]  # not aligned, so that the CPU cannot borrow it
    run(text, cpu_or_gpu, np.int32([1, 2, 3]), out=out)
    assert out.tolist() == [9, 1, 9, 2, 9, 3, 9]


def test_a_tensor_that_a_branch_passes_on_is_still_there_afterwards(cpu_or_gpu):
    text = """!t = tensor<40xf32>
        func.func @f(%x: !t, %limit: f32) -> (!t, !t) {
          %square = arith.mulf %x, %x : !t
          %first = arith.constant 0 : index
          %head = tensor.extract %x[%first] : !t
          %is_low = arith.cmpf olt, %head, %limit : f32
          %chosen = scf.if %is_low -> !t { scf.yield %square : !t } else {
            %twice = arith.addf %square, %square : !t
            scf.yield %twice : !t }
          %negated = arith.negf %chosen : !t
          return %negated, %square : !t, !t }"""
    x = np.arange(40, dtype=f32)
    np.testing.assert_array_equal(run(text, cpu_or_gpu, x, 1.0), [-x * x, x * x])
    np.testing.assert_array_equal(run(text, cpu_or_gpu, x, -1.0), [-2 * x * x, x * x])


def test_bf16_is_rounded_where_the_function_says(cpu_or_gpu):
    x, identity = random(24, 24, dtype=f32), np.eye(24).astype(bf16)
    rounded = ck.elementwise(lambda v: v, x, dtype=bf16)
    result = ck.gemm(rounded, identity, out_dtype=f32, device=cpu_or_gpu, schedule=IREE)
    np.testing.assert_array_equal(result, x.astype(bf16).astype(f32))


def test_a_score_and_its_maximum_have_the_same_bits():
    q, k, v = (random(40, 128) * f16(scale) for scale in (4000, 4000, 1))
    best = np.argmax(np.matmul(*wide(q, k.T)), axis=1)  # scores this far apart leave one weight
    np.testing.assert_array_equal(ck.attention(q, k, v, device="cpu"), v[best])


@pytest.mark.parametrize("element", ["index", "i32"])
def test_the_remainder_of_a_falling_position_is_not_folded(element, cpu_or_gpu):
    cast = "arith.addi %i, %none : index" if element == "index" else "arith.index_cast %i : index to i32"
    back = "arith.index_cast %rest : index to i32" if element == "index" else "arith.ori %rest, %rest : i32"
    text = f"""func.func @f(%x: tensor<9xi32>) -> tensor<9xi32> {{
      %none = arith.constant 0 : index
      %step = arith.constant -16 : {element}
      %first = arith.constant 144 : {element}
      %three = arith.constant 3 : {element}
      %r = tensor.generate {{ ^bb0(%i: index):
        %at = {cast}
        %scaled = arith.muli %at, %step : {element}
        %falling = arith.addi %scaled, %first : {element}
        %rest = arith.remui %falling, %three : {element}
        %word = {back}
        tensor.yield %word : i32 }} : tensor<9xi32>
      return %r : tensor<9xi32> }}"""
    np.testing.assert_array_equal(run(text, cpu_or_gpu, np.zeros(9, np.int32)), (144 - 16 * np.arange(9)) % 3)


def test_the_angle_of_two_constant_zeros_is_zero(cpu_or_gpu):
    text = """!t = tensor<4xf32>
        func.func @f(%x: !t) -> !t {
          %zero = arith.constant 0.0 : f32
          %zeros = linalg.fill ins(%zero : f32) outs(%x : !t) -> !t
          %r = linalg.map { math.atan2 } ins(%zeros, %zeros : !t, !t) outs(%x : !t)
          return %r : !t }"""
    for schedule in (IREE, None):
        assert ck.compile(text, target_of(cpu_or_gpu), schedule)(np.ones(4, f32), device=cpu_or_gpu).tolist() == [0] * 4


def test_undefined_elements_do_not_end_the_process():
    text = """!t = tensor<3xi32>
        func.func @f(%x: !t, %y: !t) -> !t {
          %quotient = arith.divsi %x, %y : !t
          %r = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
                               iterator_types = ["parallel"]} ins(%x : !t) outs(%quotient : !t) {
          ^bb0(%where: i32, %q: i32):
            %i = arith.index_cast %where : i32 to index
            %far = tensor.extract %y[%i] : !t
            %sum = arith.addi %far, %q : i32
            linalg.yield %sum : i32
          } -> !t
          return %r : !t }"""
    assert run(text, "cpu", np.int32([2**30, -(2**31), 2]), np.int32([0, -1, 2]))[2] == 3


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_reduction_is_shared_and_loses_no_term(cpu_or_gpu, axis):
    shape = (70001 if cpu_or_gpu == "cpu" else 1001, 3)[:: 1 - 2 * axis]
    text = f"""!t = tensor<{shape[0]}x{shape[1]}xf16>
        func.func @f(%x: !t, %start: tensor<3xf16>) -> tensor<3xf16> {{
          %r = linalg.reduce {{ arith.addf }} ins(%x : !t) outs(%start : tensor<3xf16>) dimensions = [{axis}]
          return %r : tensor<3xf16> }}"""
    x, start = np.sign(random(*shape)), f16([1, 2, 3])
    np.testing.assert_array_equal(run(text, cpu_or_gpu, x, start), x.sum(axis, dtype=f32) + start)


@pytest.mark.parametrize("name", ["../../up", "a\\22; touch mark", "\\FF", "_start", "x" * 300])
def test_any_name_of_a_function_stays_text(name):
    text = f'func.func @"{name}"(%x: tensor<4xf32>) -> tensor<4xf32> {{ return %x : tensor<4xf32> }}'
    assert pipelines.lower(text, as_target("cpu"), IREE).entries[0].function == "kernel"


RARE = {
    "forall": """%r = scf.forall (%i, %j) = (0, 1) to (4, 6) step (2, 3) shared_outs(%o = %x) -> !t {
        %part = tensor.extract_slice %x[%i, %j] [2, 2] [1, 1] : !t to tensor<2x2xf32>
        %twice = arith.addf %part, %part : tensor<2x2xf32>
        scf.forall.in_parallel {
          tensor.parallel_insert_slice %twice into %o[%i, %j] [2, 2] [1, 1] : tensor<2x2xf32> into !t } }""",
    "while": """%limit = arith.constant 50.0 : f32
        %r = scf.while (%t = %x) : (!t) -> !t {
          %i = arith.constant 1 : index
          %e = tensor.extract %t[%i, %i] : !t
          %low = arith.cmpf olt, %e, %limit : f32
          scf.condition(%low) %t : !t
        } do { ^bb0(%t: !t):
          %twice = arith.addf %t, %t : !t
          scf.yield %twice : !t }""",
    "indices in a tensor": """%whole = arith.fptosi %x : !t to tensor<4x6xi32>
        %at = arith.index_cast %whole : tensor<4x6xi32> to tensor<4x6xindex>
        %zero = arith.constant dense<[1, 2, 3, 4]> : tensor<4xindex>
        %sums = linalg.reduce { arith.addi } ins(%at : tensor<4x6xindex>) outs(%zero : tensor<4xindex>) dimensions = [1]
        %wide = linalg.broadcast ins(%sums : tensor<4xindex>) outs(%at : tensor<4x6xindex>) dimensions = [1]
        %back = arith.index_cast %wide : tensor<4x6xindex> to tensor<4x6xi32>
        %r = arith.sitofp %back : tensor<4x6xi32> to !t""",
    "four bits": """%whole = arith.fptosi %x : !t to tensor<4x6xi32>
        %bits = arith.trunci %whole : tensor<4x6xi32> to tensor<4x6xi4>
        %start = arith.constant dense<[1, 2, 3, 4]> : tensor<4xi4>
        %sums = linalg.reduce { arith.addi } ins(%bits : tensor<4x6xi4>) outs(%start : tensor<4xi4>) dimensions = [1]
        %wide = linalg.broadcast ins(%sums : tensor<4xi4>) outs(%bits : tensor<4x6xi4>) dimensions = [1]
        %r = arith.sitofp %wide : tensor<4x6xi4> to !t""",
    "a size that depends on data": """%i = arith.constant 0 : index
        %j = arith.constant 3 : index
        %e = tensor.extract %x[%i, %j] : !t
        %whole = arith.fptosi %e : f32 to i32
        %n = arith.index_cast %whole : i32 to index
        %rows = tensor.extract_slice %x[0, 0] [%n, 6] [1, 1] : !t to tensor<?x6xf32>
        %r = tensor.insert_slice %rows into %x[1, 0] [%n, 6] [1, 1] : tensor<?x6xf32> into !t""",
    "the newest ops of arith": """%small = arith.constant dense<1.0e-5> : !t
        %scaled = arith.mulf %x, %small : !t
        %half = arith.truncf %scaled : !t to tensor<4x6xf16>
        %flushed = arith.flush_denormals %half : tensor<4x6xf16>
        %back = arith.extf %flushed : tensor<4x6xf16> to !t
        %ones = arith.divf %back, %back : !t
        %most = arith.maximumnumf %ones, %x : !t
        %least = arith.minimumnumf %most, %ones : !t
        %whole = arith.fptosi %x : !t to tensor<4x6xi32>
        %nine = arith.constant dense<9> : tensor<4x6xi32>
        %difference:2 = arith.subui_extended %whole, %nine : tensor<4x6xi32>, tensor<4x6xi1>
        %r = arith.select %difference#1, %least, %most : tensor<4x6xi1>, !t""",
    "a loop for each element": """%r = tensor.generate { ^bb0(%i: index, %j: index):
        %first = arith.constant 0 : index
        %one = arith.constant 1 : index
        %zero = arith.constant 0.0 : f32
        %sum = scf.for %k = %first to %j step %one iter_args(%total = %zero) -> f32 {
          %e = tensor.extract %x[%i, %k] : !t
          %next = arith.addf %total, %e : f32
          scf.yield %next : f32 }
        tensor.yield %sum : f32 } : !t""",
}


@pytest.mark.parametrize("form", RARE)
def test_forms_that_the_generator_leaves_out(form, cpu_or_gpu):
    text = f"!t = tensor<4x6xf32> func.func @f(%x: !t) -> !t {{ {RARE[form]} return %r : !t }}"
    verdict = judge_text(text, cpu_or_gpu, np.arange(24, dtype=f32).reshape(4, 6), pipeline="iree")
    assert (verdict.outcome, verdict.detail, verdict.sharp) == ("right", "iree", 24)


@pytest.mark.parametrize(("count", "rank"), [(70, 0), (12, 4)])
def test_one_op_may_read_many_tensors_with_run_time_strides(count, rank, cpu_or_gpu):
    def notes(name):
        sizes, strides = ([f"{prefix}{axis}" for axis in range(rank)] for prefix in ("n", f"{name}_"))
        return f"ck.shape = {sizes}, ck.strides = {strides}".replace("'", '"')

    arguments = ", ".join(f"%x{i}: !t {{{notes(f'x{i}')}}}" for i in range(count))
    sums = " ".join(f"%s{i} = arith.addf {f'%s{i - 1}' if i > 1 else '%x0'}, %x{i} : !t" for i in range(1, count))
    text = f"""!t = tensor<{"?x" * rank}f32>
        func.func @f({arguments}, %out: !t {{{notes("out")}, ck.role = "output"}}) -> !t {{
          {sums} return %s{count - 1} : !t }}"""
    terms, out = [np.array(np.rint(random(*[3] * rank, dtype=f32))) for _ in range(count)], np.empty([3] * rank, f32)
    np.testing.assert_array_equal(run(text, cpu_or_gpu, *terms, out=out), sum(terms))


REFUSED = {
    "rounding mode": "%h = arith.truncf %x downward : !t to tensor<4xf16> %r = arith.extf %h : tensor<4xf16> to !t",
    "such as arith.extui": """%u = tensor.bitcast %x : !t to tensor<4xui32>
        %v = tensor.concat dim(0) %u, %u : (tensor<4xui32>, tensor<4xui32>) -> tensor<8xui32>
        %w = tensor.extract_slice %v[1] [4] [1] : tensor<8xui32> to tensor<4xui32>
        %r = tensor.bitcast %w : tensor<4xui32> to !t""",
    "Use tensor.extract": """%at = arith.constant dense<1> : tensor<4x1xindex>
        %r = tensor.gather %x[%at] gather_dims([0]) : (!t, tensor<4x1xindex>) -> !t""",
}


@pytest.mark.parametrize("remedy", REFUSED)
def test_what_cannot_be_lowered_is_refused_with_a_remedy(remedy):
    with pytest.raises(ck.CompileError, match=remedy):
        ck.compile(f"!t = tensor<4xf32> func.func @f(%x: !t) -> !t {{ {REFUSED[remedy]} return %r : !t }}", "cpu")


@pytest.mark.parametrize("op", ["arith.addf", "arith.mulf"])
@pytest.mark.parametrize("back", [0, 1, 10**6], ids=["itself", "the one before", "the first"])
def test_the_code_grows_linearly_with_a_chain_of_ops(op, back):
    def lines(count):
        ops = "\n".join(f"%x{i + 1} = {op} %x{i}, %x{max(i - back, 0)} : !t" for i in range(count))
        text = f"!t = tensor<8x8xf32>\nfunc.func @f(%x0: !t) -> !t {{ {ops}\n return %x{count} : !t }}"
        return pipelines.lower(text, as_target("cpu"), IREE).module.count("\n")

    assert 400 < lines(400) < 2.5 * lines(200)


@pytest.mark.parametrize("dynamic", ["", "m"])
def test_a_problem_that_is_too_large_for_one_launch_still_runs(dynamic, monkeypatch):
    """With the limits lowered, a small problem is."""
    monkeypatch.setattr(grids, "MOST_WORKGROUPS", 2)
    for module in (gpu, host):
        monkeypatch.setattr(module, "widest_grid", lambda *_: 2)
    a, b = np.rint(random(3, 70, 19)), np.rint(random(3, 19, 41))
    kernel = ck.compile(ck.Gemm.like(a, b, dynamic=dynamic), "gfx942", IREE)
    with ck.record() as launches:
        np.testing.assert_array_equal(kernel(a, b, device="emulator:gfx942"), a @ b)
    assert max(math.prod(x.grid) for x in launches) == 2
    assert ("more tiles than one launch" in kernel.note) == (not dynamic)


def test_hips_limit_on_threads_in_a_launch_is_the_one_that_is_kept():
    small = np.empty((2**26, 2, 2), f16)  # as many tiles, of 64 threads
    assert "more tiles than one launch" in ck.compile(ck.Gemm.like(small, small), "gfx942", IREE).note
    with pytest.raises(ck.ScheduleError, match="more tiles than one launch"):
        ck.compile(ck.Gemm.like(small, small), "gfx942", "pipeline=iree,block=16x16x16")
    assert grids.MOST_WORKGROUPS * grids.GPU_THREADS < 2**32


def test_barriers_on_gfx908_cannot_be_copied_into_a_branch():
    """MLIR's own `lds_barrier` is inline assembly there, which LLVM does not know to be convergent."""
    llvm = ck.compile(ck.Gemm.like(random(67, 70), random(70, 45)), "gfx908", IREE).stages["llvm"]
    assert "call void @llvm.amdgcn.s.barrier" in llvm
    assert not re.search(r"asm .*s_barrier", llvm)
