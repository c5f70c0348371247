"""The eager calls of attention. docs/attention.md gives the options, which they share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ck_mlir.api.graphs import in_graphs
from ck_mlir.api.specialization import Scheduled, run
from ck_mlir.ops.attention import Attention, AttentionBackward
from ck_mlir.ops.attention_base import Window
from ck_mlir.ops.base import Op
from ck_mlir.ops.paged_attention import PagedAttention
from ck_mlir.ops.varlen_attention import VarlenAttention, VarlenAttentionBackward


@in_graphs
def attention(
    q: Any,
    k: Any,
    v: Any,
    bias: Any = None,
    scale: float | None = None,
    causal: bool | str = False,
    *,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """`softmax(scale * q @ k.mT + bias) @ v`, for tensors of [batch, heads, sequence, size] with any strides.

    `k` and `v` may have fewer heads than `q`. A boolean `bias` keeps the keys where it is true. `scale` defaults to
    1 / sqrt(size). With `causal` true or "top_left", query m sees keys 0 to m. With "bottom_right" it sees keys 0 to
    m + N - M, so the last query sees them all. One that sees no key gives zeros.
    """
    optional = {"bias": bias, "scale": scale, "alibi_slopes": alibi_slopes, "sinks": sinks}
    options = {"causal": causal, "window": window, "softcap": softcap, "return_lse": return_lse}
    return _run(_FORWARD, (q, k, v), optional, options, out, out_dtype, device, schedule)


@in_graphs
def varlen_attention(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    scale: float | None = None,
    causal: bool | str = False,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """Attention within each of the sequences that lie one after another in tensors of [tokens, heads, size].

    Sequence b has the tokens from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`. `causal=True` is "bottom_right".
    """
    optional = {"scale": scale, "alibi_slopes": alibi_slopes, "sinks": sinks}
    options = {"causal": causal, "window": window, "softcap": softcap, "return_lse": return_lse}
    return _run(_VARLEN, (q, k, v, cu_seqlens_q, cu_seqlens_k), optional, options, out, out_dtype, device, schedule)


@in_graphs
def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    kv_lengths: Any,
    *,
    cu_seqlens_q: Any = None,
    scale: float | None = None,
    causal: bool | str = False,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """Attention on caches of [pages, page, kv_heads, size], which may be fp8 times `k_scale` and `v_scale`.

    Key n of sequence b is `k_cache[block_table[b, n // page], n % page]`, for n below `kv_lengths[b]`. `q` is
    [batch, M, heads, size], or [tokens, heads, size] with `cu_seqlens_q`. `causal=True` is "bottom_right".
    """
    optional = {"cu_seqlens_q": cu_seqlens_q, "scale": scale, "alibi_slopes": alibi_slopes, "sinks": sinks}
    optional |= {"k_scale": k_scale, "v_scale": v_scale}
    options = {"causal": causal, "window": window, "softcap": softcap, "return_lse": return_lse}
    required = q, k_cache, v_cache, block_table, kv_lengths
    return _run(_PAGED, required, optional, options, out, out_dtype, device, schedule)


@in_graphs
def attention_backward(
    do: Any,
    q: Any,
    k: Any,
    v: Any,
    o: Any,
    lse: Any,
    bias: Any = None,
    scale: float | None = None,
    causal: bool | str = False,
    *,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """(dq, dk, dv), from the gradient `do` of what `ck.attention` returned as (o, lse) with the same options.

    Every run gives the same bits.
    """
    optional = {"bias": bias, "scale": scale, "alibi_slopes": alibi_slopes, "sinks": sinks}
    options = {"causal": causal, "window": window, "softcap": softcap}
    return _run(_BACKWARD, (do, q, k, v, o, lse), optional, options, out, out_dtype, device, schedule)


@in_graphs
def varlen_attention_backward(
    do: Any,
    q: Any,
    k: Any,
    v: Any,
    o: Any,
    lse: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    scale: float | None = None,
    causal: bool | str = False,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """As `attention_backward`, for `varlen_attention`."""
    optional = {"scale": scale, "alibi_slopes": alibi_slopes, "sinks": sinks}
    options = {"causal": causal, "window": window, "softcap": softcap}
    required = do, q, k, v, o, lse, cu_seqlens_q, cu_seqlens_k
    return _run(_VARLEN_BACKWARD, required, optional, options, out, out_dtype, device, schedule)


def _by_position(like: Callable[..., Op]) -> Callable[..., Op]:
    """`like` on a kernel's own arguments, of which the last have these `names`."""

    def described(*arguments: Any, names: Sequence[str], **options: Any) -> Op:
        required = len(arguments) - len(names)
        return like(*arguments[:required], **dict(zip(names, arguments[required:], strict=True)), **options)

    return described


_FORWARD, _VARLEN, _PAGED, _BACKWARD, _VARLEN_BACKWARD = (
    _by_position(kind.like)
    for kind in (Attention, VarlenAttention, PagedAttention, AttentionBackward, VarlenAttentionBackward)
)


def _run(
    like: Callable[..., Op],
    required: Sequence[Any],
    optional: dict[str, Any],
    options: dict[str, Any],
    out: Any,
    out_dtype: Any,
    device: str,
    schedule: Scheduled,
) -> Any:
    given = {name: x for name, x in optional.items() if x is not None}
    options = {**options, "names": tuple(given), "out_dtype": out_dtype}
    return run(like, (*required, *given.values()), options, out, device, schedule)
