"""linalg that was written by hand, and that no op of the library would produce."""

import warnings

import numpy as np
import pytest
from tensor_chains import Chain

import ck_mlir as ck
from ck_mlir import dialects
from support import ROOT, assert_close, bf16, f32, i8, random, reseed, target_of, wide

EXAMPLES = ROOT / "examples"


def run(text, device, *arguments, **options):
    try:
        kernel = ck.compile(text, target_of(device), "pipeline=tiled")
    except ck.ScheduleError as refusal:
        if not device.startswith("emulator:gfx9") and "that the main loop can use" in str(refusal):
            pytest.skip(str(refusal))  # the chip multiplies no such type, as test_capabilities.py checks
        raise
    return kernel(*arguments, device=device, **options)


def test_an_epilogue_that_the_library_does_not_know(device):
    a, b, bias = random(100, 96), random(72, 96), random(72, dtype=f32)
    e = run((EXAMPLES / "banded_gemm.mlir").read_text(), device, a, b, bias, 0.25)
    c, (rows, columns) = np.matmul(*wide(a, b.T)) + bias, np.indices(e.shape)
    assert_close(e, np.where(columns <= rows, np.copysign(np.sqrt(abs(c)), c), 0.25 * columns), 96, scale=40)


def test_views_of_slices_reshapes_and_transposes(device):
    text = """
    func.func @f(%flat: tensor<4000xf16>, %b: tensor<3x8x40xf16>, %c: tensor<30x40xf32>, %old: tensor<64x48xf32>)
        -> tensor<64x48xf32> {
      %rows = tensor.expand_shape %flat [[0, 1]] output_shape [50, 80] : tensor<4000xf16> into tensor<50x80xf16>
      %at = tensor.extract_slice %rows[1, 8] [24, 30] [2, 1] : tensor<50x80xf16> to tensor<24x30xf16>
      %empty = tensor.empty() : tensor<30x24xf16>
      %a = linalg.transpose ins(%at : tensor<24x30xf16>) outs(%empty : tensor<30x24xf16>) permutation = [1, 0]
      %bk = tensor.collapse_shape %b [[0, 1], [2]] : tensor<3x8x40xf16> into tensor<24x40xf16>
      %e = linalg.matmul ins(%a, %bk : tensor<30x24xf16>, tensor<24x40xf16>) outs(%c : tensor<30x40xf32>)
          -> tensor<30x40xf32>
      %new = tensor.insert_slice %e into %old[2, 4] [30, 40] [2, 1] : tensor<30x40xf32> into tensor<64x48xf32>
      return %new : tensor<64x48xf32>
    }"""
    flat, b, c, old = random(4000), random(3, 8, 40), random(30, 40, dtype=f32), random(64, 48, dtype=f32)
    (expected,) = wide(old)
    expected[2:62:2, 4:44] = np.matmul(*wide(flat.reshape(50, 80)[1:49:2, 8:38].T, b.reshape(24, 40))) + c
    assert_close(run(text, device, flat, b, c, old), expected, 24)


def test_a_named_convolution_padded_with_ones(device):
    text = """
    func.func @f(%x: tensor<2x9x8xf16>, %w: tensor<3x8x16xf16>) -> tensor<2x9x16xf32> {
      %one = arith.constant 1.0 : f16
      %padded = tensor.pad %x low[0, 1, 0] high[0, 1, 0] {
      ^bb0(%i: index, %j: index, %k: index):
        tensor.yield %one : f16
      } : tensor<2x9x8xf16> to tensor<2x11x8xf16>
      %zeros = arith.constant dense<0.0> : tensor<2x9x16xf32>
      %y = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<2x11x8xf16>, tensor<3x8x16xf16>)
          outs(%zeros : tensor<2x9x16xf32>) -> tensor<2x9x16xf32>
      return %y : tensor<2x9x16xf32>
    }"""
    x, w = random(2, 9, 8), random(3, 8, 16)
    padded, taps = wide(np.pad(x, [(0, 0), (1, 1), (0, 0)], constant_values=1), w)
    assert_close(run(text, device, x, w), sum(padded[:, i : i + 9] @ taps[i] for i in range(3)), 24)


SQUARE, TALL, BOTH = "tensor<8x8xf32>", "tensor<12x8xf32>", "affine_map<(i, j) -> (i, j)>"
ROWS, COLUMNS = np.indices((8, 8))


def after_a_product(ops, result, role=None):
    """A function in which %c is %a times %b, and `ops` make %r."""
    old = f', %old: {result} {{ck.role = "{role}"}}' if role else ""
    return f"""
    func.func @f(%a: {SQUARE}, %b: {SQUARE}{old}) -> {result} {{
      %zeros = arith.constant dense<0.0> : {SQUARE}
      %c = linalg.matmul ins(%a, %b : {SQUARE}, {SQUARE}) outs(%zeros : {SQUARE}) -> {SQUARE}
      {ops}
      return %r : {result}
    }}"""


def mapped(body, element="f32", shape="8x8", written="i, j", second="parallel"):
    """A generic on the product, whose `body` makes %y of %x, %total, %i and %j."""
    result = f"tensor<{shape}x{element}>"
    ops = f"""
      %start = arith.constant dense<1.0> : {result}
      %r = linalg.generic {{indexing_maps = [{BOTH}, affine_map<(i, j) -> ({written})>],
          iterator_types = ["parallel", "{second}"]}} ins(%c : {SQUARE}) outs(%start : {result}) {{
      ^bb0(%x: f32, %total: {element}):
        %i = linalg.index 0 : index
        %j = linalg.index 1 : index
        {body}
        linalg.yield %y : {element}
      }} -> {result}"""
    return after_a_product(ops, result)


def by_any_pipeline(text, device, **options):
    """The result, and the factors, which are small whole numbers."""
    a, b = (np.rint(random(8, 8, dtype=f32)) for _ in range(2))
    with warnings.catch_warnings(action="ignore"):
        return ck.compile(text, target_of(device))(a, b, device=device, **options), a, b


@pytest.mark.parametrize(
    ("number", "ops", "expected"),
    [
        (-2, "%q = arith.floordivsi %i, %k : index", ROWS // -2),
        (
            1,
            "%u = arith.subi %i, %j : index  %v = arith.addi %j, %k : index  %q = arith.floordivsi %u, %v : index",
            (ROWS - COLUMNS) // (COLUMNS + 1),
        ),
        (2**30, "%u = arith.muli %i, %k : index  %q = arith.minsi %u, %j : index", np.minimum(ROWS << 30, COLUMNS)),
        (5, "%u = arith.subi %i, %j : index  %q = arith.remsi %u, %k : index", np.fmod(ROWS - COLUMNS, 5)),
        (6, "%u = arith.xori %i, %j : index  %q = arith.andi %u, %k : index", (ROWS ^ COLUMNS) & 6),
        (2**31 - 1, "%q = arith.cmpi sle, %i, %k : index", 1),
    ],
)
def test_indices_that_unsigned_32_bit_arithmetic_would_get_wrong(device, number, ops, expected):
    cast = "arith.extui %q : i1" if "cmpi" in ops else "arith.index_cast %q : index"
    body = f"""%k = arith.constant {number} : index  {ops}  %whole = {cast} to i32
        %real = arith.sitofp %whole : i32 to f32  %y = arith.addf %x, %real : f32"""
    a, b = (np.rint(random(8, 8, dtype=f32)) for _ in range(2))
    e = run(mapped(body), device, a, b)
    np.testing.assert_array_equal(e, a @ b + expected)


def test_a_row_reduction_in_f16(device):
    body = "%half = arith.truncf %x : f32 to f16  %y = arith.maximumf %half, %total : f16"
    e, a, b = by_any_pipeline(mapped(body, "f16", "8", "i", "reduction"), device)
    np.testing.assert_array_equal(e, (a @ b).max(axis=1, initial=1))


@pytest.mark.parametrize("combiner", ["maxnumf", "minnumf"])
def test_a_row_of_nothing_but_nan_stays_nan_where_nan_is_skipped(device, combiner):
    text = mapped(f"%y = arith.{combiner} %x, %total : f32", "f32", "8", "i", "reduction")
    a, b = np.rint(random(8, 8, dtype=f32)), np.rint(random(8, 8, dtype=f32))
    a[2, 0] = b[0, 5] = np.nan
    e = run(text.replace("dense<1.0>", "dense<0x7FC00000>"), device, a, b)
    np.testing.assert_array_equal(e, (np.fmax if combiner == "maxnumf" else np.fmin).reduce(a @ b, axis=1))


@pytest.mark.parametrize(
    ("kind", "combiners"),
    [
        (np.int32, {"muli": np.multiply, "maxsi": np.maximum, "minsi": np.minimum, "xori": np.bitwise_xor}),
        (np.uint32, {"maxui": np.maximum, "minui": np.minimum, "andi": np.bitwise_and, "ori": np.bitwise_or}),
    ],
)
def test_rows_reduced_by_each_integer_combiner(device, kind, combiners):
    row, whole = "tensor<12xi32>", "tensor<12x3xi32>"
    types = ", ".join([row] * len(combiners))
    reductions = (
        f"%{x} = linalg.reduce {{ arith.{x} }} ins(%c : {whole}) outs(%start : {row}) dimensions = [1]\n"
        for x in combiners
    )
    text = f"""
    func.func @f(%a: tensor<12x16xi8>, %b: tensor<16x3xi8>, %start: {row}) -> ({types}) {{
      %zeros = arith.constant dense<0> : {whole}
      %c = linalg.matmul ins(%a, %b : tensor<12x16xi8>, tensor<16x3xi8>) outs(%zeros : {whole}) -> {whole}
      {"".join(reductions)}
      return {", ".join(f"%{x}" for x in combiners)} : {types}
    }}"""
    a, b, start = random(12, 16, dtype=i8), random(16, 3, dtype=i8), random(12, dtype=np.int32)
    terms = np.column_stack([a.astype(np.int32) @ b, start])
    for (name, combine), e in zip(combiners.items(), run(text, device, a, b, start), strict=True):
        np.testing.assert_array_equal(e.view(kind), combine.reduce(terms.view(kind), axis=1, dtype=kind), name)


def test_a_row_result_that_ignores_its_sum_is_added_once(device):
    row, each = "tensor<8xf32>", "affine_map<(i) -> (i)>"
    text = f"""
    func.func @f(%a: {SQUARE}, %d: {row}, %e: {SQUARE} {{ck.role = "output"}}, %old: {row} {{ck.role = "accumulate"}})
        -> ({SQUARE}, {row}) {{
      %c = linalg.matmul ins(%a, %a : {SQUARE}, {SQUARE}) outs(%a : {SQUARE}) -> {SQUARE}
      %sums = linalg.reduce {{ arith.addf }} ins(%c : {SQUARE}) outs(%d : {row}) dimensions = [1]
      %r = linalg.generic {{indexing_maps = [{each}, {each}, {each}], iterator_types = ["parallel"]}}
          ins(%sums, %d : {row}, {row}) outs(%old : {row}) {{
      ^bb0(%ignored: f32, %x: f32, %before: f32):
        %after = arith.addf %before, %x : f32
        linalg.yield %after : f32
      }} -> {row}
      return %c, %r : {SQUARE}, {row}
    }}"""
    a, d, out = np.rint(random(8, 8, dtype=f32)), random(8, dtype=f32), (np.zeros((8, 8), f32), np.ones(8, f32))
    c, r = run(text, device, a, d, out=out)
    np.testing.assert_array_equal(c, a + a @ a)
    np.testing.assert_array_equal(r, 1 + d)


def test_a_gemm_that_ignores_its_product_keeps_a_gemms_schedule(device):
    a, d, target = random(20, 16), random(20, dtype=f32), target_of(device)
    count = ck.RowReduction("sum", lambda x: 1.0)
    op = ck.GemmReduce.like(a, a.T, d, epilogue=lambda c, d: d, reductions=[count], out_dtype=f32)
    e, counts = ck.compile(op, target, "pipeline=tiled,split_k=1")(a, a.T, d, device=device)
    np.testing.assert_array_equal(e, np.tile(d, (20, 1)))
    np.testing.assert_array_equal(counts, np.full(20, 20))
    op = ck.Gemm.like(a, a.T, d, epilogue=lambda c, d: d, out=e, accumulate=True)
    ck.compile(op, target, "pipeline=tiled,split_k=1")(a, a.T, d, out=e, device=device)
    np.testing.assert_array_equal(e, np.tile(2 * d, (20, 1)))


def test_a_product_of_joined_operands_with_a_slice_and_an_element_replaced(device):
    chain = Chain(reseed(0))
    a = chain.concat(1, chain.argument(20, 5), chain.roll(chain.argument(20, 12), 0, 3))
    c = chain.matmul(a, chain.insert(9, chain.argument(17, 24), [16, 2]))
    e = chain.insert(7, chain.insert_slice(chain.argument(3, 4), c, slice(1, 6, 2), slice(8, 12)), [3, 3])
    np.testing.assert_array_equal(run(chain.text(e), device, *(x.data for x in chain.arguments)), e.data)


def test_clamps_and_the_classes_of_floats(device):
    real, flags, whole = (f"tensor<8x{x}>" for x in ("f32", "i1", "i8"))
    tests = ("isnan", "isinf", "isfinite", "isnormal")
    lines = (f"%{x} = math.{x} %x : {real}  %{x}8 = arith.extui %{x} : {flags} to {whole}\n" for x in tests)
    text = f"""
    func.func @f(%x: {real}, %low: {real}, %high: {real}) -> ({real}, {", ".join([whole] * 4)}) {{
      %clamped = math.clampf %x to [%low, %high] : {real}
      {"".join(lines)}
      return %clamped, {", ".join(f"%{x}8" for x in tests)} : {real}, {", ".join([whole] * 4)}
    }}"""
    x, one = np.array([np.nan, np.inf, -np.inf, 0, 1e-40, -(2.0**-126), 0.5, -3], f32), np.ones(8, f32)
    expected = np.clip(x, -1, 1), np.isnan(x), np.isinf(x), np.isfinite(x), np.arange(8) > 4
    for result, wanted in zip(run(text, device, x, -one, one), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_a_function_of_halves_is_rounded_once(device):
    """They start as bf16, and LLVM cannot compile the copysign inside sinh if it sees that."""
    text = """
    func.func @f(%x: tensor<7xbf16>) -> tensor<7xf16> {
      %wide = arith.extf %x : tensor<7xbf16> to tensor<7xf32>
      %half = arith.truncf %wide : tensor<7xf32> to tensor<7xf16>
      %y = math.sinh %half : tensor<7xf16>
      return %y : tensor<7xf16>
    }"""
    x = np.array([-0.0, 1e-4, -3e-3, 0.02, 0.5, -2, 11], bf16)
    assert run(text, device, x).tobytes() == np.sinh(*wide(x)).astype(np.float16).tobytes()


def test_a_quotient_of_integers_beside_padding(device):
    text = """
    func.func @f(%x: tensor<5xi32>, %y: tensor<5xi32>) -> tensor<9xi32> {
      %q = arith.divsi %x, %y : tensor<5xi32>
      %seven = arith.constant 7 : i32
      %r = tensor.pad %q low[3] high[1] { ^bb0(%i: index): tensor.yield %seven : i32 } : tensor<5xi32> to tensor<9xi32>
      return %r : tensor<9xi32>
    }"""
    x, y = np.array([[9, -9, 9, 0, 2**31 - 1], [2, 2, -4, 1, -1]], np.int32)
    np.testing.assert_array_equal(run(text, device, x.copy(), y.copy()), [7, 7, 7, 4, -4, -2, 0, 1 - 2**31, 7])


def test_the_later_of_two_overlapping_slices_wins(device):
    ops = f"""
      %top = tensor.extract_slice %old[0, 0] [8, 8] [1, 1] : {TALL} to {SQUARE}
      %low = tensor.extract_slice %old[4, 0] [8, 8] [1, 1] : {TALL} to {SQUARE}
      %ab = linalg.matmul ins(%a, %b : {SQUARE}, {SQUARE}) outs(%top : {SQUARE}) -> {SQUARE}
      %ba = linalg.matmul ins(%b, %a : {SQUARE}, {SQUARE}) outs(%low : {SQUARE}) -> {SQUARE}
      %half = tensor.insert_slice %ab into %old[0, 0] [8, 8] [1, 1] : {SQUARE} into {TALL}
      %r = tensor.insert_slice %ba into %half[4, 0] [8, 8] [1, 1] : {SQUARE} into {TALL}"""
    e, a, b = by_any_pipeline(after_a_product(ops, TALL, "accumulate"), device, out=np.ones((12, 8), f32))
    np.testing.assert_array_equal(e, 1 + np.vstack([a[:4] @ b, b @ a]))


def test_an_output_that_is_cleared_in_part(device):
    ops = f"""
      %zero = arith.constant 0.0 : f32
      %kept = tensor.extract_slice %old[0, 0] [10, 8] [1, 1] : {TALL} to tensor<10x8xf32>
      %cleared = tensor.pad %kept low[0, 0] high[2, 0] {{
      ^bb0(%i: index, %j: index):
        tensor.yield %zero : f32
      }} : tensor<10x8xf32> to {TALL}
      %r = tensor.insert_slice %c into %cleared[0, 0] [8, 8] [1, 1] : {SQUARE} into {TALL}"""
    e, _, _ = by_any_pipeline(after_a_product(ops, TALL, "output"), device, out=np.ones((12, 8), f32))
    assert not e[10:].any()


def test_unsigned_bytes(device):
    text = """
    func.func @f(%a: tensor<16x32xi8>, %b: tensor<32x16xi8>) -> tensor<16x16xi32> {
      %zeros = arith.constant dense<0> : tensor<16x16xi32>
      %c = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<16x32xi8>, tensor<32x16xi8>)
          outs(%zeros : tensor<16x16xi32>) -> tensor<16x16xi32>
      return %c : tensor<16x16xi32>
    }"""
    a, b = random(16, 32, dtype=i8), random(32, 16, dtype=i8)
    with pytest.warns(UserWarning, match="not a sum of products"):
        kernel = ck.compile(text, target_of(device))
    assert_close(kernel(a, b, device=device), np.matmul(*wide(a.view(np.uint8), b.view(np.uint8))), 32)


def test_a_function_inside_a_sum_of_products(device):
    square = "tensor<32x32xf32>"
    maps = ", ".join(f"affine_map<(i, j, k) -> ({x})>" for x in ("i, k", "k, j", "i, j"))
    text = f"""
    func.func @f(%a: {square}, %b: {square}) -> {square} {{
      %zeros = arith.constant dense<0.0> : {square}
      %c = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel", "parallel", "reduction"]}}
          ins(%a, %b : {square}, {square}) outs(%zeros : {square}) {{
      ^bb0(%x: f32, %y: f32, %total: f32):
        %size = math.absf %x : f32
        %term = arith.mulf %size, %y : f32
        %sum = arith.addf %total, %term : f32
        linalg.yield %sum : f32
      }} -> {square}
      return %c : {square}
    }}"""
    a, b = random(32, 32, dtype=f32), random(32, 32, dtype=f32)
    with pytest.warns(UserWarning, match="not a sum of products"):
        kernel = ck.compile(text, target_of(device))
    assert_close(kernel(a, b, device=device), np.matmul(*wide(abs(a), b)), 32)


CHAINED = """
func.func @f(%a: tensor<32x32xf32>, %b: tensor<32x32xf32>) -> tensor<32x32xf32> {
  %zeros = arith.constant dense<0.0> : tensor<32x32xf32>
  %c = linalg.matmul ins(%a, %b : tensor<32x32xf32>, tensor<32x32xf32>) outs(%zeros : tensor<32x32xf32>)
      -> tensor<32x32xf32>
  %e = linalg.matmul ins(%c, %b : tensor<32x32xf32>, tensor<32x32xf32>) outs(%zeros : tensor<32x32xf32>)
      -> tensor<32x32xf32>
  return %e : tensor<32x32xf32>
}"""


def test_a_product_that_feeds_another_goes_through_memory():
    kernel = ck.compile(CHAINED, "gfx942", "pipeline=tiled")
    assert "goes through memory as f32" in kernel.note
    ck.verify(kernel, reference=lambda a, b: a @ b @ b)


def test_other_ir_goes_to_the_iree_pipeline_with_the_reason():
    head, _, tail = CHAINED.replace("ins(%c", "ins(%b").rpartition("%zeros")
    seeded = f"{head}%c{tail}"
    with pytest.warns(UserWarning, match="starts from the result of another"):
        kernel = ck.compile(seeded, "gfx942")
    assert kernel.schedule.pipeline == "iree"
    assert "starts from the result of another" in kernel.note
    ck.verify(kernel, reference=lambda a, b: a @ b + b @ b)
    with pytest.raises(ck.ScheduleError, match="starts from the result of another"):
        ck.compile(seeded, "gfx942", "pipeline=tiled")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("func.func @f(", "the MLIR is invalid at"),
        ("", "must hold one function"),
        ("func.func @f(%a: tensor<?xi8> {ck.shape = [4]}) -> tensor<?xi8> { return %a : tensor<?xi8> }", "name each"),
        ("func.func @f(%a: tensor<4xi24>) -> tensor<4xi24> { return %a : tensor<4xi24> }", "i24 is not supported"),
        ("func.func @f(%a: f32) -> f32 { return %a : f32 }", "must return one or more tensors"),
        (mapped("%y = arith.truncf %x toward_zero : f32 to f16", "f16"), "has a rounding mode"),
    ],
    ids=lambda text: text[:32],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(ck.CompileError, match=message):
        ck.compile(text, "gfx942")


def test_an_ops_own_linalg_compiles_to_the_same_code():
    kernel = ck.compile(
        ck.Gemm.like(random(40, 64), random(48, 64).T, random(48), epilogue=lambda c, d: c + d), "gfx942"
    )
    assert ck.compile(kernel.mlir, "gfx942").hsaco == kernel.hsaco


@pytest.mark.parametrize("remainder", ["remui", "remsi"])
def test_a_remainder_of_a_falling_sequence(remainder, device):
    """2^32 - 16 is a multiple of 3, and -16 is not."""
    text = f"""
    func.func @f(%a: tensor<9xi32>) -> tensor<9xi32> {{
      %empty = tensor.empty() : tensor<9xi32>
      %r = linalg.map ins(%a : tensor<9xi32>) outs(%empty : tensor<9xi32>) (%x: i32, %unused: i32) {{
        %step = arith.constant -16 : i32
        %start = arith.constant 144 : i32
        %three = arith.constant 3 : i32
        %fall = arith.muli %x, %step : i32
        %value = arith.addi %fall, %start : i32
        %left = arith.{remainder} %value, %three : i32
        linalg.yield %left : i32
      }}
      return %r : tensor<9xi32>
    }}"""
    x = np.arange(9, dtype=np.int32)
    np.testing.assert_array_equal(run(text, device, x), (144 - 16 * x) % 3)


def test_a_reduction_that_writes_only_a_diagonal():
    with pytest.warns(UserWarning, match="lowered by the iree pipeline"):
        kernel = ck.compile(mapped("%y = arith.addf %x, %total : f32", written="i, i", second="reduction"), "gfx942")
    ck.verify(kernel)


def test_attention_from_text_is_held_to_its_linalg(device):
    """Its weights are rounded relative to a running maximum, and not to the row's as the text has it."""
    q, k = random(1, 1, 20, 32), random(1, 1, 300, 32)
    text = dialects.build(ck.Attention.like(q, k, k))
    kernel = ck.compile(text, target_of(device))
    ck.verify(kernel, device=device)
    other = ck.compile(text.replace("0.176776692", "0.178"), target_of(device))
    with pytest.raises(ck.VerificationError):
        ck.verify(ck.Kernel(None, text, other._program, other._binary), device=device)


def test_a_computed_scale_counts_for_nothing_beyond_the_end_of_k(device):
    """The last step has blocks that lie past K. There a load gives 0, whose reciprocal would make NaN of the sums."""
    data, scales, real = "tensor<32x96xi8>", "tensor<32x3xf32>", "tensor<32x96xf32>"
    text = f"""
    func.func @f(%a: {data}, %scales: {scales}, %b: tensor<96x32xi8>) -> tensor<32x32xf32> {{
      %one = arith.constant 1.0 : f32
      %none = tensor.empty() : {real}
      %scaled = linalg.generic {{indexing_maps = [{BOTH}, affine_map<(i, j) -> (i, j floordiv 32)>, {BOTH}],
          iterator_types = ["parallel", "parallel"]}} ins(%a, %scales : {data}, {scales}) outs(%none : {real}) {{
      ^bb0(%x: i8, %divisor: f32, %unused: f32):
        %value = arith.sitofp %x : i8 to f32
        %scale = arith.divf %one, %divisor : f32
        %y = arith.mulf %value, %scale fastmath<reassoc> : f32
        linalg.yield %y : f32
      }} -> {real}
      %wide = arith.sitofp %b : tensor<96x32xi8> to tensor<96x32xf32>
      %zeros = arith.constant dense<0.0> : tensor<32x32xf32>
      %c = linalg.matmul ins(%scaled, %wide : {real}, tensor<96x32xf32>) outs(%zeros : tensor<32x32xf32>)
          -> tensor<32x32xf32>
      return %c : tensor<32x32xf32>
    }}"""
    a, b = random(32, 96, dtype=i8), random(96, 32, dtype=i8)
    divisors = np.exp2(np.rint(random(32, 3, dtype=f32)))
    c = ck.compile(text, target_of(device), "block=64x64x128")(a, divisors, b, device=device)
    assert_close(c, np.matmul(*wide(a / divisors.repeat(32, 1), b)), 96, scale=2**16)
