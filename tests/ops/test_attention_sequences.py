"""Sequences of varying length, and the paged cache."""

import numpy as np
import pytest
from attention_support import dense, paged, varlen

import ck_mlir as ck
from ck_mlir import compiler
from ck_mlir.pipelines.tiled.lang import memory
from support import OCP, bf16, f16, f32, is_emulated, random, shaped, target_of

ON = "emulator:gfx942"


def test_the_cpu_runs_each_kind():
    varlen((4, 2), [5, 0, 30], [9, 20, 40], causal=True, sinks=random(4)).check("cpu")
    varlen((2, 1), [5, 7, 0], [0, 20, 3], window=(4, 1), softcap=3).check_gradients("cpu")
    paged((4, 2), [3, 1], [50, 0], 5, cache=OCP[0], k_scale=0.5, v_scale="each", causal=True).check("cpu")


@pytest.mark.parametrize("sizes", [(192, 128), (256, 256), (576, 512)])
def test_wide_heads_are_fused(device, sizes):
    with ck.record() as launches:
        paged((16, 1), 1, [70, 33], sizes=sizes, dtype=bf16).check(device)
    assert {x.schedule.pipeline for x in launches} == {"tiled"}


def test_pages_that_a_window_has_left_behind_need_not_exist(device):
    problem = paged((2, 1), 2, [200, 90], causal=True, window=(30, 0))
    _, k, v, table, _ = problem.tensors
    k[table[0, :10]] = v[table[0, :10]] = np.nan
    table[0, :9] = -1
    problem.check(device)


@pytest.mark.parametrize(
    "mask", [{"bias": np.arange(90) < 50}, {"bias": np.where(np.arange(90) < 50, 0, -np.inf).astype(f32)}]
)
def test_a_hidden_key_may_hold_nan(device, mask):
    problem = dense(1, (2, 2), 20, 90, (32, 32), **mask)
    problem.tensors[1][..., 50:, :] = np.nan
    problem.check(device)


def test_a_value_that_no_window_reaches_may_hold_nan(device):
    problem = dense(1, (2, 1), 3, 100, (32, 32), causal="bottom_right", window=(20, 0))
    for x in problem.tensors[1:]:
        x[..., :77, :] = np.nan
    problem.check(device)


def test_decoding_compiles_few_kernels():
    q, cache = random(1, 4, 1, 32), random(1, 2, 1000, 32)
    pages, table = cache.reshape(125, 8, 2, 32), np.arange(125, dtype=np.int32)[None]
    before = compiler.runs
    for length in (*range(1, 6), 17, 64, 65, 200, 513, 1000):
        ck.attention(q, *[cache[:, :, :length].copy()] * 2, device=ON)
        live = table[:, : -(-length // 8)]
        ck.paged_attention(q.swapaxes(1, 2), pages, pages, live, np.array([length], np.int32), device=ON)
    assert compiler.runs - before <= 7


def test_decoding_reads_the_live_cache_once():
    problem = paged((8, 2), 1, [3000, 17, 1111], sizes=(128, 128))
    with ck.record() as launches:
        problem.check(ON)
    live = 2 * (3000 + 17 + 1111) * 2 * 128 * 2
    assert live < sum(x.global_bytes_read for x in launches) <= 1.1 * live
    assert not any(x.lds_bank_conflicts for x in launches)


@pytest.mark.parametrize("chip", ["gfx942", "sm_90a"])
def test_one_long_sequence_fills_the_chip(chip):
    cache, lengths = shaped(2048, 16, 8, 128), shaped(1, dtype=np.int32)
    op = ck.PagedAttention.like(shaped(1, 1, 32, 128), cache, cache, shaped(1, 2048, dtype=np.int32), lengths)
    program = ck.compile(op, chip)._program
    assert int(program.entries[0].dispatches[0].grid) >= 0.95 * program.target.compute_units


def test_a_cache_beyond_4_gib(request, device):
    """Its last pages are read. numpy gives the others no memory until they are touched."""
    if is_emulated(device) and request.config.getoption("--draws") == 1:
        pytest.skip("copying it takes half a minute; pass --draws 2")
    small = paged((2, 1), 1, [40], sizes=(32, 32))
    q, k, v, table, lengths = small.tensors
    first, cache = 2**22, np.zeros((2**22 + len(k), 16, 2, 32), f16)
    cache[first:] = np.concatenate([k, v], axis=2)
    small.tensors = (
        q,
        cache[:, :, :1],
        cache[:, :, 1:],
        np.where(table < len(k), table + first, -1).astype(np.int32),
        lengths,
    )
    assert cache[:first].nbytes > 2**32
    small.check(device)


def test_the_kernel_for_such_a_cache_on_a_small_one(monkeypatch):
    monkeypatch.setattr(memory, "NEAR_BYTES", 4096)  # which gives it 64-bit addresses
    paged((2, 1), 1, [41, 300], sizes=(48, 48)).check(ON)


def test_the_bits_do_not_depend_on_the_order_of_workgroups(device):
    problem, results = paged((4, 1), 1, [1500, 30], sizes=(32, 32)), set()
    for seed in (None, 1):
        with ck.emulator_options(shuffle_seed=seed), ck.record() as launches:
            results.add(problem.check(device)[0].tobytes())
    assert len(results) == 1 and launches[0].schedule.split_k > 1


@pytest.mark.parametrize("kind", ["paged", "varlen", "gradients"])
def test_wild_integers_touch_nothing_outside_the_tensors(tmp_path, kind):
    """A loaded kernel does not check them, and the emulator faults on any access outside a tensor."""
    if kind == "paged":
        problem = paged((2, 1), [3, 1, 2], [40, 9, 70], sizes=(32, 32))
        arguments = [*problem.tensors, problem.options["cu_seqlens_q"]]
        op = ck.PagedAttention.like(*problem.tensors, **problem.options, causal=True)
    else:
        q, *_ = arguments = list(varlen((2, 1), [30, 1, 70], [40, 9, 70], (32, 32)).tensors)
        op = ck.VarlenAttention.like(*arguments, causal=True)
        if kind == "gradients":
            arguments = [q, *arguments[:3], q, np.zeros(q.shape[1::-1], f32), *arguments[3:]]
            op = ck.VarlenAttentionBackward.like(*arguments, causal=True)
    ck.compile(op, "gfx942").save(tmp_path)
    wild, rng = np.array([-(2**31), -1, 0, 5, 90, 10**6, 2**31 - 1], np.int32), np.random.default_rng(0)
    for _ in range(6):
        with ck.record() as launches:
            ck.load(tmp_path)(*(rng.choice(wild, x.shape) if x.dtype == np.int32 else x for x in arguments), device=ON)
        assert launches


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("block_table", (1, 0), 99, r"block_table\[1, 0\] is 99, but k_cache has pages 0 to 5"),
        ("block_table", (0, 2), -1, r"block_table\[0, 2\] is -1"),
        ("kv_lengths", 0, 65, r"kv_lengths\[0\] is 65; it must be from 0 to 64"),
        ("kv_lengths", 1, -1, r"kv_lengths\[1\] is -1"),
        ("cu_seqlens_q", 0, 1, r"cu_seqlens_q\[0\] is 1; the offsets must start at 0"),
        ("cu_seqlens_q", 2, 2, r"cu_seqlens_q\[2\] is 2"),
        ("cu_seqlens_q", 2, 7, "the 6 tokens of q"),
    ],
)
def test_integers_on_the_host_that_are_out_of_range_are_refused(name, place, value, message):
    problem = paged((1, 1), [3, 1], [40, 9], sizes=(16, 16))
    given = dict(zip(("q", "k_cache", "v_cache", "block_table", "kv_lengths"), problem.tensors, strict=True))
    given |= problem.options
    given[name][place] = value
    with pytest.raises(ck.OperandError, match=message):
        ck.paged_attention(**given, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": shaped(2, 4, dtype=np.int64)}, "block_table is i64; attention takes i32"),
        ({"block_table": shaped(3, 4, dtype=np.int32)}, "a row for each of the 2 sequences"),
        ({"kv_lengths": shaped(3, dtype=np.int32)}, r"must have shape \(2,\)"),
        ({"q": shaped(2, 1, 3, 32)}, "3 heads of q must be a multiple of the 2"),
        ({"q": shaped(2, 4, 32)}, "with cu_seqlens_q"),
        ({"v_cache": shaped(9, 16, 2, 32, dtype=bf16)}, "v_cache is bf16"),
        ({"k_scale": shaped(4, dtype=f32)}, r"\(2,\) or \(9, 16, 2\)"),
        ({"alibi_slopes": shaped(2, dtype=f32)}, r"\(4,\) or \(2, 4\)"),
        ({"window": 5}, r"\(left, right\)"),
        ({"window": (-2, 0)}, r"\(left, right\)"),
        ({"softcap": -1}, "a positive number"),
        ({"dynamic": "k"}, "b, m and n"),
    ],
)
def test_operands_that_do_not_fit_are_refused(change, message):
    given = dict.fromkeys(("k_cache", "v_cache"), shaped(9, 16, 2, 32)) | {"q": shaped(2, 1, 4, 32)}
    given |= {"block_table": shaped(2, 4, dtype=np.int32), "kv_lengths": shaped(2, dtype=np.int32)}
    with pytest.raises(ck.OperandError, match=message):
        ck.PagedAttention.like(**given | change)


def test_a_step_replays_from_a_graph_on_a_gpu(device):
    torch = pytest.importorskip("torch")
    if is_emulated(device):
        pytest.skip("needs a GPU that torch can use")
    problem = paged((8, 2), 1, [300, 700], sizes=(128, 128))
    *tensors, lengths = (torch.from_numpy(x).cuda() for x in problem.tensors)
    op = ck.PagedAttention.like(*tensors, lengths)
    kernel, graph, out = ck.compile(op, target_of(device)), torch.cuda.CUDAGraph(), torch.empty_like(tensors[0])
    kernel(*tensors, lengths, out=out)
    with torch.cuda.graph(graph):
        kernel.enqueue(*tensors, lengths, out=out)
    for new in ([1, 699], [300, 0], [77, 130]):
        lengths.copy_(torch.tensor(new))
        graph.replay()
        expected = ck.paged_attention(*problem.tensors[:4], np.array(new, np.int32), device="cpu")
        np.testing.assert_allclose(out.cpu().numpy(), expected, atol=2e-3)
