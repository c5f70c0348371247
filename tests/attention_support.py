"""Attention and its gradients in float64, one sequence and head at a time, and drawn problems of every kind."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

import ck_mlir as ck
from support import OCP, bf16, f16, f32, f64, random, wide


@dataclass
class Head:
    """One query head of one sequence. Each result comes with the same sum of its terms' magnitudes."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    from_end: bool
    scale: float | None = None
    causal: bool | str = False
    window: tuple | None = None
    softcap: float | None = None
    bias: np.ndarray | None = None
    slope: float = 0
    sink: float = -np.inf

    def __post_init__(self):
        self.q, self.k, self.v = wide(self.q, self.k, self.v)
        self.scale = self.q.shape[1] ** -0.5 if self.scale is None else self.scale
        from_end = {"top_left": False, "bottom_right": True}.get(self.causal, self.from_end)
        ahead = np.arange(len(self.k)) - np.arange(len(self.q))[:, None] - from_end * (len(self.k) - len(self.q))
        left, right = (np.inf if x in (None, -1) else x for x in self.window or (None, None))
        seen = (-left <= ahead) & (ahead <= (0 if self.causal else right))
        scores = self.scale * self.q @ self.k.T
        self.cap_slope = 1 - np.tanh(scores / self.softcap) ** 2 if self.softcap else 1
        scores = (self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores) - self.slope * abs(ahead)
        if self.bias is not None:
            seen &= self.bias if self.bias.dtype == bool else self.bias != -np.inf
            scores += 0 if self.bias.dtype == bool else self.bias.astype(f64)
        scores = np.where(seen, scores, -np.inf)
        self.lse = np.logaddexp(np.logaddexp.reduce(scores, axis=1, initial=-np.inf), self.sink)
        self.weights = np.exp(scores - np.where(np.isneginf(self.lse), 0, self.lse)[:, None])
        self.k, self.v = (np.where(seen.any(0)[:, None], x, 0) for x in (self.k, self.v))

    def result(self):
        return self.weights @ self.v, self.weights @ abs(self.v)

    def gradients(self, do, o):
        do, o = wide(do, o)
        inner = (do * o).sum(1, keepdims=True)
        ds = self.scale * self.weights * np.nan_to_num(self.cap_slope) * (do @ self.v.T - inner)
        pairs = (ds, self.k), (ds.T, self.q), (self.weights.T, do)
        return [np.stack([a @ b, abs(a) @ abs(b)]) for a, b in pairs]


def assert_near(result, expected, magnitude, dtype):
    """The weights and the result are each rounded once. The rest covers f32 scores, and gfx90a's flushing."""
    assert result.shape == expected.shape
    limit = float(ml_dtypes.finfo(dtype).eps) / 2 * (magnitude + np.abs(expected)) + 1e-3
    errors = np.abs(result.astype(f64) - expected)
    assert (errors < limit).all(), (
        f"{(~(errors < limit)).sum()} of {errors.size} are off: {np.argwhere(~(errors < limit))[:3]}"
    )


@dataclass
class Problem:
    """`sequences` has, for each, where its queries lie in q, and its keys and values as [keys, heads, size]."""

    kind: str
    tensors: tuple
    sequences: list
    options: dict = field(default_factory=dict)
    key_places: list = field(default_factory=list)

    def __repr__(self):
        shown = {name: getattr(x, "shape", x) for name, x in self.options.items()}
        return f"{self.kind} {[(x.shape, x.dtype.name) for x in self.tensors]} {shown}"

    def by_token(self, x):
        """A tensor like q, with its tokens before its heads."""
        return x.swapaxes(1, 2) if self.kind == "attention" else x

    def heads(self):
        q, given = self.by_token(self.tensors[0]), self.options
        count, rules = q.shape[-2], {x: given[x] for x in ("scale", "causal", "window", "softcap") if x in given}
        for b, (rows, k, v) in enumerate(self.sequences):
            for h in range(count):
                own, shared = dict(rules), h // (count // k.shape[1])
                if "bias" in given:
                    own["bias"] = np.broadcast_to(given["bias"], (len(q), count, q.shape[1], len(k)))[b, h]
                if "alibi_slopes" in given:
                    own["slope"] = np.broadcast_to(given["alibi_slopes"], (len(self.sequences), count))[b, h]
                if "sinks" in given:
                    own["sink"] = float(given["sinks"][h])
                yield (
                    b,
                    rows,
                    h,
                    shared,
                    Head(q[rows][:, h], k[:, shared], v[:, shared], self.kind != "attention", **own),
                )

    def check(self, device, schedule=None):
        q = self.tensors[0]
        o, lse = getattr(ck, self.kind)(
            *self.tensors, **self.options, return_lse=True, device=device, schedule=schedule
        )
        expected, logarithms = np.zeros((2, *self.by_token(o).shape)), np.full(lse.swapaxes(-1, -2).shape, -np.inf)
        logarithms[...] = self.options.get("sinks", -np.inf)  # what tokens beyond the last sequence get
        for _, rows, h, _, head in self.heads():
            expected[:, rows, ..., h, :], logarithms[rows, ..., h] = head.result(), head.lse
        assert_near(self.by_token(o), *expected, q.dtype)
        np.testing.assert_allclose(lse.swapaxes(-1, -2), logarithms, atol=2e-3, rtol=1e-5)
        return o, lse

    def check_gradients(self, device, schedule=None):
        """From the reference's own results, so that no forward kernel is needed."""
        (q, k, v, *offsets), heads = self.tensors, list(self.heads())
        do, o = random(*q.shape[:-1], v.shape[-1], dtype=q.dtype), np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
        lse = np.zeros(self.by_token(q).shape[:-1], f32)
        expected = [np.zeros((2, *self.by_token(x).shape)) for x in (q, k, v)]
        for b, rows, h, shared, head in heads:
            self.by_token(o)[rows, ..., h, :], lse[rows, ..., h] = head.result()[0], head.lse
            dq, dk, dv = head.gradients(*(self.by_token(x)[rows][:, h] for x in (do, o)))
            expected[0][:, rows, ..., h, :] = dq
            expected[1][:, self.key_places[b], ..., shared, :] += dk
            expected[2][:, self.key_places[b], ..., shared, :] += dv
        arguments = do, q, k, v, o, np.ascontiguousarray(lse.swapaxes(-1, -2)), *offsets
        results = getattr(ck, f"{self.kind}_backward")(*arguments, **self.options, device=device, schedule=schedule)
        for result, wanted in zip(results, expected, strict=True):
            assert_near(self.by_token(result), *wanted, q.dtype)
        return results


def dense(batch, heads, queries, keys, sizes=(64, 64), dtype=f16, **options):
    """`heads` and `sizes` are the queries' and the values'."""
    q = random(batch, heads[0], queries, sizes[0], dtype=dtype)
    k, v = (random(batch, keys, heads[1], size, dtype=dtype) for size in sizes)
    sequences = [(b, k[b], v[b]) for b in range(batch)]
    return Problem("attention", (q, k.swapaxes(1, 2), v.swapaxes(1, 2)), sequences, options, list(range(batch)))


def _packed(lengths, heads, size, dtype, spare):
    """Tokens beyond the last sequence hold NaN."""
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    x = random(starts[-1] + spare, heads, size, dtype=dtype)
    x[starts[-1] :] = np.nan
    return x, starts, list(map(slice, starts, starts[1:]))


def varlen(heads, queries, keys, sizes=(64, 64), dtype=f16, spare=3, **options):
    q, q_starts, rows = _packed(queries, heads[0], sizes[0], dtype, spare)
    (k, k_starts, places), (v, _, _) = (_packed(keys, heads[1], size, dtype, 2 * spare) for size in sizes)
    sequences = [(own, k[place], v[place]) for own, place in zip(rows, places, strict=True)]
    return Problem("varlen_attention", (q, k, v, q_starts, k_starts), sequences, options, places)


def paged(heads, queries, keys, page=16, sizes=(64, 64), dtype=f16, cache=None, **options):
    """`queries` is one number for all sequences, or a list. All that no sequence uses is NaN, or no page's number."""
    counts = [-(-n // page) for n in keys]
    order = np.argsort(random(sum(counts) + 2, dtype=f32))
    table = np.resize(np.array([-1, 2**31 - 1, len(order), order[-1]], np.int32), (len(keys), max(counts) + 1))
    caches = [np.full((len(order), page, heads[1], size), np.nan, cache or dtype) for size in sizes]
    if isinstance(queries, int):
        q, rows = random(len(keys), queries, heads[0], sizes[0], dtype=dtype), range(len(keys))
    else:
        q, options["cu_seqlens_q"], rows = _packed(queries, heads[0], sizes[0], dtype, 2)
    for name in ("k_scale", "v_scale"):
        if isinstance(options.get(name), str):
            options[name] = np.exp2(np.round(random(*caches[0].shape[:3], dtype=f32)))
    sequences = []
    for b, (own, n) in enumerate(zip(rows, keys, strict=True)):
        table[b, : counts[b]] = order[sum(counts[:b]) :][: counts[b]]
        place, values = (table[b, np.arange(n) // page], np.arange(n) % page), []
        for x, name in zip(caches, ("k_scale", "v_scale"), strict=True):
            x[place] = random(n, *x.shape[2:], dtype=x.dtype)
            values.append(x[place].astype(f64) * np.broadcast_to(options.get(name, 1), x.shape[:3])[place][..., None])
        sequences.append((own, *values))
    return Problem("paged_attention", (q, *caches, table, np.array(keys, np.int32)), sequences, options)


def drawn(rng, kind):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def lengths(most):
        return [int(pick(0, 1, *rng.integers(2, most, 3))) for _ in range(batch)]

    batch, shared, dtype = int(rng.integers(1, 4)), pick(1, 2), pick(f16, bf16)
    heads, size = (shared * pick(1, 1, 3, 4), shared), pick(16, 32, 40, 64, 64, 80, 128)
    sizes, most = (size, pick(size, size, 24, 64)), 200 // heads[0] + 20
    choices = {
        "scale": pick(0.3, 1.5 / size, -0.2),
        "causal": pick(True, "top_left", "bottom_right"),
        "window": (pick(-1, 0, 5, 70), pick(None, 0, 9)),
        "softcap": pick(2.0, 30),
        "alibi_slopes": rng.random(pick((heads[0],), (batch, heads[0])), f32) / 4,
        "sinks": random(heads[0], dtype=pick(f32, dtype)),
    }
    options = {name: x for name, x in choices.items() if rng.random() < (0.6 if name == "causal" else 0.35)}
    if kind == "varlen":
        return varlen(heads, lengths(most), lengths(200), sizes, dtype, pick(0, 3), **options)
    if kind == "paged":
        if cache := pick(None, None, *OCP):
            scales = 0.75, rng.random(shared, f32) + 0.5, np.full((), 0.5, f32), "each"
            options |= {"k_scale": pick(*scales), "v_scale": pick(*scales)}
        queries = pick(1, 1, 3, lengths(most))
        return paged(heads, queries, lengths(500), pick(1, 5, 16, 16, 64, 256), sizes, dtype, cache, **options)
    queries, keys = pick(1, *map(int, rng.integers(2, most, 2))), pick(1, 128, *map(int, rng.integers(2, 400, 3)))
    if rng.random() < 0.5:
        bias = random(*(pick(1, n) for n in (batch, heads[0], queries)), keys, dtype=pick(f32, dtype))
        options["bias"] = pick(bias > -1, np.where(bias > 1, -np.inf, bias).astype(bias.dtype))
    return dense(batch, heads, queries, keys, sizes, dtype, **options)
