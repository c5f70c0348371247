"""Fused functions as machine code: what models use, every primitive, and how calls find their kernels."""

import functools
import pickle

import numpy as np
import pytest
from formula_support import any_chip, assert_all_match, assert_matches, run
from numpy_functions import ON_FLOATS, ON_INTEGERS, SHAPES, by_numpy, edge_integers

import ck_mlir as ck
from ck_mlir import compiler, dtypes
from ck_mlir.launch import fingerprint
from ck_mlir.ops import formula
from support import OCP, bf16, embedded, f16, f32, f64, i8, random, shaped, target_of, wide


def add_rms_norm_quantize(x, residual, weight):
    total = x + residual
    y = total * ck.rsqrt((total * total).mean(-1, keepdims=True) + 1e-6) * weight
    scale = abs(y).max(-1, keepdims=True) / 448
    return y / scale, total, scale[..., 0]


def rope(x, cos, sin):
    first, second = np.split(x, 2, axis=-1)
    return x * cos[:, None] + np.concatenate([-second, first], axis=-1) * sin[:, None]


def interleaved_rope(x, angles):
    cos, sin, even, odd = np.cos(angles)[:, None], np.sin(angles)[:, None], x[..., ::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def swiglu(x):
    half = x.shape[-1] // 2
    return ck.silu(x[..., :half]) * x[..., half:]


def quantize_blocks(x):
    blocks = x.reshape(x.shape[0], -1, 32)
    scale = abs(blocks).max(-1) / 448
    return (blocks / scale[..., None]).reshape(x.shape), scale


def unpack_int4(words, scale):
    return np.stack([words << 4 >> 4, words >> 4], -1).reshape(words.shape[0], -1) * scale


def causal_softmax(x):
    query, key = (np.arange(n, like=x) for n in x.shape[-2:])
    weights = np.exp(np.where(key <= query[:, None], 0.125 * x, -np.inf))
    return weights / weights.sum(-1, keepdims=True)


MODELS = {
    add_rms_norm_quantize: lambda: ((*random(2, 9, 264, dtype=bf16), random(264, dtype=bf16)), (OCP[0], None, f32)),
    rope: lambda: ((embedded(random(7, 3, 64), (1, 0, 2), 8)[0], *random(2, 7, 64, dtype=f32)), f16),
    interleaved_rope: lambda: ((random(7, 3, 64), 4000 * random(7, 32, dtype=f32)), f16),
    swiglu: lambda: ((random(5, 272, dtype=bf16),), None),
    quantize_blocks: lambda: ((random(5, 160),), (OCP[0], f32)),
    unpack_int4: lambda: ((random(6, 40, dtype=i8), random(80)), None),
    causal_softmax: lambda: ((random(2, 21, 37),), None),
}


@pytest.mark.parametrize("function", MODELS)
def test_what_models_use_is_one_launch_on_a_gpu(function, request):
    arguments, out_dtype = MODELS[function]()
    number = list(MODELS).index(function)
    with ck.record() as launches:
        options = {"out_dtype": out_dtype, "dynamic": () if number % 2 else 0}
        results = run(any_chip(request, number), ck.fuse(function), *arguments, **options)
    assert len(launches) == 1
    assert_all_match(results, by_numpy(function, *(x if x.dtype == i8 else x.astype(f64) for x in arguments)))


def check_together(functions, where, *arguments):
    """As one op, since each compile costs a second."""

    def together(x, y):
        return [function(x, y) for function in functions]

    assert_all_match(run(where, ck.fuse(together), *arguments), by_numpy(together, *arguments))


BATCHES = ON_FLOATS[:11], ON_FLOATS[11:], SHAPES[:9], SHAPES[9:]


@pytest.mark.parametrize("batch", range(len(BATCHES)))
def test_every_function_on_a_gpu(batch, request):
    check_together(
        BATCHES[batch], any_chip(request, 2 * batch + 1), random(4, 3, 8, dtype=f32), random(3, 8, dtype=f32)
    )


@pytest.mark.parametrize("batch", range(len(BATCHES)))
def test_every_function_on_the_cpu(batch):
    check_together(BATCHES[batch], "cpu", random(4, 3, 8, dtype=f32), random(3, 8, dtype=f32))


@pytest.mark.parametrize(("chip", "dtype"), list(enumerate([i8, np.uint16, np.int64, np.uint32, np.uint64, np.uint8])))
def test_integers_on_a_gpu(chip, dtype, request):
    x = edge_integers(dtype)
    check_together(ON_INTEGERS, any_chip(request, chip), x[:, None], x)


def test_integers_on_the_cpu():
    x = edge_integers(np.int32)
    check_together(ON_INTEGERS, "cpu", x[:, None], x)


def test_casts_and_masks(device):
    types = np.bool_, np.uint8, np.int16, np.uint32, np.int64, np.uint64, bf16, f64
    x, mask = abs(40 * random(3, 50, dtype=f32)), random(50) > 0

    def casts(x, mask):
        return [np.where(mask, x, 0).astype(dtype) for dtype in types] + [x.astype(t).astype(f32) for t in types[1:5]]

    assert_all_match(run(device, ck.fuse(casts), x, mask), by_numpy(casts, x, mask))


@pytest.mark.parametrize("types", [dtypes.ALL[:10], dtypes.ALL[10:]], ids=["ck", "others"])
def test_every_type_can_be_reduced(types, device):
    def extremes(*tensors):
        return np.stack([x.max(1).astype(f32) + x.sum(1, f32) for x in tensors])

    tensors = [(abs(random(3, 40, dtype=i8) // 16)).astype(dtype.numpy) for dtype in types]
    assert_all_match(run(device, ck.fuse(extremes), *tensors), [extremes(*wide(*tensors))])


def test_a_gemm_epilogue_has_the_same_element_wise_functions(device):
    def epilogue(c, words):
        nibble = (words.astype(np.int32) >> 2) & 15
        return np.sin(c) * ck.rsqrt(1 + c * c) + nibble + (c / 3).astype(f16)

    a, b, words = np.rint(2 * random(20, 16)), np.rint(2 * random(16, 24)), random(24, dtype=i8)
    kernel = ck.compile(ck.Gemm.like(a, b, words, epilogue=epilogue, out_dtype=f32), target_of(device))
    assert_matches(kernel(a, b, words, device=device), epilogue(np.matmul(*wide(a, b)), words))
    ck.verify(kernel, device=device)


@pytest.fixture
def compiles(monkeypatch):
    modules, compile_module = [], compiler.compile_module
    monkeypatch.setattr(compiler, "compile_module", lambda *x: modules.append(x) or compile_module(*x))
    return modules


def test_a_loop_over_200_row_counts_compiles_a_few_kernels(device, compiles):
    x, weight = random(200, 48), random(48)
    exact = x.astype(f64)
    expected = exact * weight / np.sqrt((exact * exact).mean(-1, keepdims=True) + 1e-6)
    for rows in range(1, 201):
        assert_matches(ck.rms_norm(x[:rows], weight, device=device), expected[:rows])
    assert len(compiles) <= 6


def test_a_function_that_needs_its_row_count_gets_no_run_time_rows():
    def rows_left_open(function):
        return [op._signature.free_sizes for op, _ in ck.fuse(function).like(shaped(6, 8))._generalizations()]

    assert ["size0"] in rows_left_open(lambda x: x / x.shape[0])
    for function in (lambda x: x / len(x)), (lambda x: x[1:]), (lambda x: x if x.shape[0] > 4 else -x):
        assert rows_left_open(function) == [["size1"]]


SHIFT = 1.0


def test_a_warm_call_is_not_traced_but_sees_a_changed_global(monkeypatch):
    @ck.fuse
    def centred(x, *, dtype=f32):
        halves = [ck.softmax(half) - half.mean(axis=-1, keepdims=True) for half in np.split(x, 2, -1)]
        return (np.concatenate(halves, -1) + SHIFT).astype(dtype)

    x = random(3, 8, dtype=f32)
    first = centred(x, device="cpu"), ck.softmax(x, axes=[0], device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(formula, "_trace", None)
        assert_all_match((centred(x, device="cpu"), ck.softmax(x, axes=[0], device="cpu")), first)
    monkeypatch.setitem(globals(), "SHIFT", 3.0)
    assert_matches(centred(x, device="cpu"), first[0] + 2)


def test_keys_follow_what_a_fused_function_calls():
    def keys(scale):
        inner = ck.fuse(lambda x: x * scale)

        @functools.wraps(ck.softmax)
        def decorated(x):
            return ck.softmax(x) * scale

        functions = (lambda x: inner(x)), decorated, functools.partial(np.multiply, scale)
        return set(map(fingerprint.of_option, functions))

    assert keys(2.0) == keys(2.0)
    assert keys(2.0).isdisjoint(keys(3.0))


def test_tensors_by_keyword_and_by_any_name():
    fused, x = ck.fuse(lambda größe, out, *more, first, second: größe + out + sum(more) + first - second), shaped(3)
    op = fused.like(x, x, x, second=x, first=x)
    assert [p.name for p in op._signature] == ["arg0", "arg1", "arg2", "first", "second", "out"]
    assert pickle.loads(pickle.dumps(op)) == op == fused.like(x, x, x, first=x, second=x)


def test_a_saved_kernel_runs(device, tmp_path):
    x = random(40, 72)
    op = ck.Reduce.like(x, "min", axes=0, return_indices=True, dynamic=0)
    ck.compile(op, target_of(device)).save(tmp_path)
    assert_all_match(ck.load(tmp_path)(x[:33], device=device), (x[:33].min(0), x[:33].argmin(0)))
