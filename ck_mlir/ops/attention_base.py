"""What the kinds of attention share: which keys a query sees, how it scores them, and their run-time sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ck_mlir.arguments import as_flag, is_flag, is_real, refuse
from ck_mlir.capabilities import INPUT_TYPES
from ck_mlir.dtypes import ALL, DType, bf16, f16, f32
from ck_mlir.errors import OperandError
from ck_mlir.ops import run_time_axes
from ck_mlir.ops.base import Op
from ck_mlir.ops.operands import is_scalar, output_type, tensor_type
from ck_mlir.signature import ALIGNMENT, Parameter, Role, Signature, SizePromise, TensorType, checked_promises
from ck_mlir.tracing.steps import RunTimeLength

Window = tuple[int | None, int | None] | None
FLOATS = f16, bf16, f32
LONGEST_SEQUENCE = 2**26  # that is left to run time; so sums of positions fit in 32 bits
_WIDEST_WINDOW = 2**30
# A kernel takes those of these inputs that it has, in this order.
_INPUTS = (
    *("do", "q", "k", "k_cache", "v", "v_cache", "o", "lse", "block_table", "kv_lengths", "cu_seqlens_q"),
    *("cu_seqlens_k", "bias", "scale", "alibi_slopes", "sinks", "k_scale", "v_scale"),
)
# The letter of `dynamic=` that leaves each size to run time.
_LETTERS = {"b": "b", "offsets": "b", "m": "m", "n": "n", "pages": "n"}


class Scoring(NamedTuple):
    """The options that every kind takes, as they were given."""

    scale: Any
    causal: Any
    window: Any
    softcap: Any
    alibi_slopes: Any
    sinks: Any


@dataclass(frozen=True, repr=False)
class AttentionOp(Op):
    _q: TensorType
    _k: TensorType
    _v: TensorType
    _bias: TensorType | None
    _fixed_scale: float | None  # None if the kernel is passed one
    _horizon: int | None  # a query sees the keys up to so many past its own position
    _out: TensorType
    _lookback: int | None = None  # and from so many before it
    _from_end: bool = False  # whether the last query's position is the last key's; if not, the first's is the first's
    _softcap: float | None = None
    _others: tuple[Parameter, ...] = ()
    _promises: tuple[SizePromise, ...] = ()
    _hides_nan: bool = True  # false only to state it as the first release did, which finds that one's tuning results

    _TYPES = ALL  # `like` checks each tensor's
    _NAMES: ClassVar[tuple[str, str, str]] = ("k", "v", "out")  # of `_k`, `_v` and `_out`
    _PATIENCE: ClassVar[Mapping[str, int]]  # how many eager calls that differ only in these sizes get their own kernel

    @classmethod
    def _described(
        cls,
        operands: tuple[TensorType, TensorType, TensorType],
        out: TensorType,
        scoring: Scoring,
        heads: tuple[int, ...],
        from_end: bool,
        others: Sequence[Parameter] = (),
        bias: TensorType | None = None,
    ) -> Self:
        """`heads` is the shape of one number for each sequence and head. `from_end` is what `causal=True` means."""
        (q, k, v), scale = operands, scoring.scale
        size = q.shape_at({})[-1]
        if not (scale is None or is_scalar(scale)):
            raise OperandError(f"scale must be a number, or None for 1 / sqrt({size}), not a {type(scale).__name__}.")
        check_type(out, "the result", FLOATS)
        (lookback, horizon), (is_causal, from_end) = _window(scoring.window), _alignment(scoring.causal, from_end)
        per_head = {"alibi_slopes": (scoring.alibi_slopes, (heads[-1:], heads)), "sinks": (scoring.sinks, [heads[-1:]])}
        given = [shaped(x, name, FLOATS, *shapes) for name, (x, shapes) in per_head.items() if x is not None]
        horizon = 0 if is_causal else horizon
        fixed = 1 / math.sqrt(size) if scale is None else None
        rules = lookback, False, _softcap(scoring.softcap)
        return cls(q, k, v, bias, fixed, horizon, out, *rules, (*others, *given))._aligned(from_end)

    def _aligned(self, from_end: bool) -> Self:
        """With the queries' positions counted from that end, if a mask or ALiBi depends on them."""
        matters = (self._lookback, self._horizon) != (None, None) or "alibi_slopes" in self._named
        return replace(self, _from_end=from_end and matters)

    @classmethod
    def _gradients_of(cls, forward: AttentionOp, do: Any, o: Any, lse: Any, out: Any, out_dtype: Any) -> Self:
        """`forward` returns lse. Its sinks are taken and never read, since all that they do is in that."""
        shape, operands = forward._out.shape_at({}), (forward._q, forward._k, forward._v)
        inputs = [shaped(do, "do", [forward._q.dtype], shape), shaped(o, "o", FLOATS, shape)]
        inputs.append(shaped(lse, "lse", [f32], forward._named["lse"].tensor.shape_at({})))
        inputs += [p for p in forward._others if p.name != "lse"]
        outs = _outs(out, ("dq", "dk", "dv"))
        dq, dk, dv = (output_type(x, out_dtype, y.dtype, y.shape_at({})) for x, y in zip(outs, operands, strict=True))
        results = [Parameter(name, x, Role.OUTPUT) for name, x in (("dq", dq), ("dk", dk), ("dv", dv))]
        for result in results:
            check_type(result.tensor, result.name, FLOATS)
        return cls(**vars(replace(forward, _out=dq, _others=(*inputs, *results[1:]))))

    @property
    def _signature(self) -> Signature:
        (k, v, out), scale = self._NAMES, f32 if self._fixed_scale is None else None
        own = {"q": self._q, k: self._k, v: self._v, "bias": self._bias, "scale": scale}
        inputs = [Parameter(name, kind) for name, kind in own.items() if kind]
        inputs += [p for p in self._others if p.role is Role.INPUT]
        outputs = [Parameter(out, self._out, Role.OUTPUT), *(p for p in self._others if p.role is not Role.INPUT)]
        return Signature((*sorted(inputs, key=lambda p: _INPUTS.index(p.name)), *outputs), promises=self._promises)

    @property
    def _named(self) -> dict[str, Parameter]:
        return {p.name: p for p in self._signature}

    @property
    def _group(self) -> int:
        """How many query heads share a head of K and V."""
        queries, keys = self._heads
        return queries // keys if keys else 1

    @property
    def _heads(self) -> tuple[int, int]:
        """Of the queries and of the keys."""
        return int(self._q.shape[-2]), int(self._k.shape[-2])

    def _sizes_along(self, parameter: Parameter) -> Sequence[str]:
        """For each axis, the name of its size in `_LETTERS`, or "" if it is always compiled in."""
        raise NotImplementedError

    def _sizes(self, letters: str) -> dict[str, int]:
        """The sizes that these letters stand for."""
        axes = (x for p in self._signature.tensors for x in zip(self._sizes_along(p), p.tensor.shape, strict=True))
        return {name: int(size) for name, size in axes if name and _LETTERS[name] in letters}

    def _left_to_run_time(self, letters: Any) -> Self:
        if not isinstance(letters, str) or not set(letters) <= set("bmn"):
            raise OperandError(f"dynamic={letters!r} must be a string of the letters b, m and n.")
        if not (sizes := self._sizes(letters)):
            return self
        # Only a bias is read along the keys, and gains from a variant for aligned lengths.
        multiples = {name: None if name == "n" and self._bias else 1 for name in sizes}
        mosts = {name: max(LONGEST_SEQUENCE // int(self._k.shape[1] if name == "pages" else 1), 1) for name in sizes}
        promises, loose = [SizePromise(name, multiples[name], mosts[name]) for name in sizes], {}
        if {"b", "offsets"} <= sizes.keys():
            promises = [replace(x, factors=("offsets",), plus=-1) if x.name == "b" else x for x in promises]
        promises = [replace(x, least=1) if x.name == "offsets" else x for x in promises]
        for p in self._signature.tensors:
            axes = zip(self._sizes_along(p), p.tensor.shape_at({}), strict=True)
            loose[p.name] = run_time_axes.loosened(p, tuple(RunTimeLength((x,)) if x in sizes else n for x, n in axes))
            unit = None if p.name == "bias" else _stride_unit(p.tensor, loose[p.name])
            promises += [
                SizePromise(stride, unit) for stride in loose[p.name].strides if isinstance(stride, str) and unit
            ]
        k, v, out = (loose[name] for name in self._NAMES)
        others = tuple(replace(p, type=loose.get(p.name, p.type)) for p in self._others)
        fields = {"_q": loose["q"], "_k": k, "_v": v, "_bias": loose.get("bias"), "_out": out, "_others": others}
        return replace(self, **fields, _promises=checked_promises(promises, [x.name for x in promises]))  # type: ignore[arg-type]

    def _generalizations(self) -> Iterator[tuple[Self, int]]:
        for letters, patience in self._PATIENCE.items():
            sizes = self._sizes(letters)
            if sizes and all(0 < size <= LONGEST_SEQUENCE for size in sizes.values()):
                yield self._left_to_run_time(letters), patience


def _stride_unit(example: TensorType, loose: TensorType) -> int:
    """What divides the strides of every tensor that is laid out like the example, as far as wide accesses care."""
    shape, strides = example.shape_at({}), example.strides_at({})
    if loose.strides[-1:] != (1,) or isinstance(loose.shape[-1], str) or not example.dtype.is_float:
        return 1
    steps = (stride for size, stride in zip(shape[:-1], strides[:-1], strict=True) if size > 1)
    return math.gcd(ALIGNMENT // example.dtype.size, shape[-1], *steps)


def _alignment(causal: Any, from_end: bool) -> tuple[bool, bool]:
    """Whether the mask is causal, and whether positions count from the end."""
    if isinstance(causal, str) and causal in ("top_left", "bottom_right"):
        return True, causal == "bottom_right"
    if not is_flag(causal):
        refuse(causal, "causal", 'False, True, "top_left" or "bottom_right"')
    return bool(causal), from_end


def _window(window: Any) -> tuple[int | None, int | None]:
    sides = (None, None) if window is None else window
    is_pair = isinstance(sides, tuple | list) and len(sides) == 2
    if not is_pair or not all(x is None or (hasattr(x, "__index__") and not np.ndim(x) and x >= -1) for x in sides):
        refuse(window, "window", "(left, right): the keys seen on each side of a query, with -1 or None for all")
    left, right = (None if x is None or not 0 <= x < _WIDEST_WINDOW else int(x) for x in sides)
    return left, right


def _softcap(cap: Any) -> float | None:
    if not (cap is None or (is_real(cap) and cap is not True and 0 <= cap < 1e38)):
        refuse(cap, "softcap", "a positive number, or 0 or None for no cap")
    return float(cap) if cap else None


def check_type(tensor: TensorType, name: str, allowed: Sequence[DType]) -> None:
    if tensor.dtype not in allowed:
        *most, last = map(str, allowed)
        names = " or ".join(filter(None, (", ".join(most), last)))
        raise OperandError(f"{name} is {tensor.dtype}; attention takes {names} there. Convert it.")


def check_heads(found: str, queries: int, keys: int) -> None:
    if queries != keys and (not keys or not queries or queries % keys):
        raise OperandError(f"{found}; the {queries} heads of q must be a multiple of the {keys} of the keys.")


def check_operand_types(found: str, q: TensorType, *others: TensorType) -> None:
    if q.dtype not in INPUT_TYPES["attention"] or any(x.dtype is not q.dtype for x in others):
        raise OperandError(f"{found}; they must all be f16, or all bf16. Convert them.")


def shaped(value: Any, name: str, allowed: Sequence[DType], *shapes: tuple[int, ...]) -> Parameter:
    """An input that must have one of these types and shapes."""
    tensor = tensor_type(value, name)
    check_type(tensor, name, allowed)
    if tensor.shape not in shapes:
        expected = " or ".join(map(str, dict.fromkeys(shapes)))
        raise OperandError(f"{name} has shape {tensor.shape}; with these operands it must have shape {expected}.")
    return Parameter(name, tensor)


def forward_results(
    out: Any, out_dtype: Any, q: TensorType, v: TensorType, return_lse: Any, lse_shape: tuple[int, ...]
) -> tuple[TensorType, list[Parameter]]:
    """The result's type, and lse if it is asked for."""
    outs = _outs(out, ("o", "lse") if as_flag(return_lse, "return_lse") else ("o",))
    result = output_type(outs[0], out_dtype, q.dtype, (*q.shape_at({})[:-1], v.shape_at({})[-1]))
    extra = [Parameter("lse", output_type(x, None, f32, lse_shape), Role.OUTPUT) for x in outs[1:]]
    for lse in extra:
        check_type(lse.tensor, "lse", [f32])
    return result, extra


def _outs(out: Any, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(out, tuple) and len(out) != len(names):
        raise OperandError(f"out has {len(out)} tensors, but the results are {', '.join(names)}.")
    return out if isinstance(out, tuple) else [out, *[None] * (len(names) - 1)]
