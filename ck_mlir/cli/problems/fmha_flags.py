"""What the flags of ck_tile's attention mean: its masks, biases, data and lengths, and which of them are refused."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import MOST_GROUPS, Field, Values, code, integer, per_group
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.problem import Draw
from ck_mlir.cli.problems.tile_rows import PRECISIONS


@dataclass(frozen=True)
class Mask:
    """A query sees so many keys on each side of its place, or all if that is negative."""

    corner: str = ""  # t if the first query's place is the first key's, and b if the last's is the last's
    left: int = -1
    right: int = -1

    def __str__(self) -> str:
        return f"{self.corner}({self.left}:{self.right})" if self.corner else "n"


@dataclass(frozen=True)
class Bias:
    kind: str = "n"  # or e, for one number per score, or alibi
    rank: int = 0  # how many more axes it has than the least: the heads and then the batch, or for alibi the batch

    def __str__(self) -> str:
        return self.kind + f"[{self.rank}]" * bool(self.rank)


_MASKS = {"0": Mask(), "n": Mask()} | {word: Mask(corner, -1, 0) for word, corner in zip("1t2b", "ttbb", strict=True)}
_BIAS_WORDS = {Bias(): ("0", "n"), Bias("e"): ("1", "e", "elementwise"), Bias("alibi"): ("2", "a", "alibi")}
_RANKS = {"n": 1, "e": 3, "alibi": 2}


def _mask(word: str) -> Mask:
    if window := re.fullmatch(r"([tb]):(-?\d{1,10}),(-?\d{1,10})", word):
        return Mask(window[1], int(window[2]), int(window[3]))
    if centred := re.fullmatch(r"x([tb]):(-?\d{1,10})", word):
        width = int(centred[2])
        return Mask(centred[1], width // 2, (width - 1) // 2) if width > 0 else _MASKS[centred[1]]
    if word not in _MASKS:
        raise ValueError("0, 1 or t, 2 or b, t:left,right, b:left,right, xt:width or xb:width")
    return _MASKS[word]


def _bias(word: str) -> Bias:
    name, _, rank = word.partition(":")
    for bias, words in _BIAS_WORDS.items():
        if name in words and rank in ("", *map(str, range(_RANKS[bias.kind]))):
            return Bias(bias.kind, int(rank or 0))
    raise ValueError("n, e, e:1, e:2, a or a:1")


MODE = code("mode", {0: "batch", 1: "group"})
MASK = Field(
    "mask", "0 none; t or b causal from the top left or bottom right; t:l,r, b:l,r, xt:w, xb:w a window", _mask
)
BIAS = Field("bias", "n none; e for each score, e:1 and head, e:2 and sequence; a ALiBi, a:1 for each sequence", _bias)


def _cosines(count: int, random: np.random.Generator) -> np.ndarray:
    return np.cos(np.arange(count))


def _rounded_normal(count: int, random: np.random.Generator) -> np.ndarray:
    return np.rint(inits.normal(-3, math.sqrt(3))(count, random))


FORWARD_DATA: Mapping[str, Draw] = {
    **dict.fromkeys(("ui", "0"), inits.Fill(-3, 3).draw),
    **dict.fromkeys(("uf", "1"), inits.POSITIVE.draw),
    **dict.fromkeys(("tf", "2"), _cosines),
    "ni": _rounded_normal,
    "nf": inits.normal(0, math.sqrt(3)),
}
BACKWARD_DATA: Mapping[str, Draw] = {"0": inits.Fill(-2, 2).draw, "1": inits.POSITIVE.draw, "2": _cosines}


def init(methods: Mapping[str, Draw]) -> Field:
    """The word is looked up later, so that a line for fp8 is refused for its type and not for its data."""
    return Field("init", f"the data: {', '.join(methods)}", str)


def lengths(name: str, help: str, least: int = -1) -> Field:
    listed = per_group(integer(name, help, least))
    return Field(name, f"{help}; in group mode a list, whose last is the mean of the rest", listed.read)


def settle_forward(values: Values) -> Values:
    """Adds `queries`, `keys` and `room`, which have an entry for each sequence, and the rest that `fmha` reads."""
    values = _settled(values, values["scale_s"], FORWARD_DATA)
    if values["squant"] == "1":
        raise UsageError("-squant=1 scales fp8 data, but attention takes fp16 or bf16. Leave it out.")
    for name, is_used in (("s_knew", values["s_knew"] != 0), ("rotary_dim", values["rotary_dim"] > 0)):
        if is_used:
            raise UsageError(
                f"-{name}={values[name]} needs a kernel that appends to the cache, and there is none. Leave it out."
            )
    if values["page_block_size"] and values["cache_batch_idx"]:
        values["cache_batch_idx"] = 0
        values["notes"].append("As in CK, -cache_batch_idx has no effect with -page_block_size.")
    has_cache = bool(values["page_block_size"] or values["cache_batch_idx"])
    if has_cache and values["mode"] == "group":
        values["mode"] = "batch"
        values["notes"].append("As in CK, a cache takes batch mode.")
    if values["mode"] == "batch" and values["s_kpad"] != [-1]:
        values["s_kpad"] = [-1]
        values["notes"].append("As in CK, -s_kpad has no effect in batch mode.")
    values |= _sequences(values, ["s", "s_k", "s_kpad"], listed=1)
    if has_cache:  # its first sequence is the longest
        values["keys"][1:] = values["random"].integers(0, values["keys"][0], values["b"] - 1, endpoint=True).tolist()
    return values


def settle_backward(values: Values) -> Values:
    values = _settled(values, values["scale"], BACKWARD_DATA) | {"s_kpad": [-1]}
    if values["dbias"]:
        raise UsageError("-dbias=1 asks for the bias's gradient, which no kernel here gives. Use -dbias=0.")
    return values | _sequences(values, ["s", "s_k"], listed=0)


def _settled(values: Values, scale: float, methods: Mapping[str, Draw]) -> Values:
    if values["p_drop"]:
        raise UsageError(f"-p_drop is {values['p_drop']:g}, but attention has no dropout here. Use -p_drop=0.")
    if values["prec"] not in PRECISIONS:
        raise UsageError(f"-prec is {values['prec']}, but attention takes queries in fp16 or bf16. Use one of those.")
    if values["init"] not in methods:
        raise UsageError(f"init is {values['init']!r}; it must be one of {', '.join(methods)}.")
    if values["b"] > MOST_GROUPS:
        raise UsageError(f"-b is {values['b']}; the limit is {MOST_GROUPS}. Move a factor of it into -h.")
    heads, size = (values[own] if values[own] >= 0 else values[other] for own, other in (("h_k", "h"), ("d_v", "d")))
    if not heads or values["h"] % heads:
        raise UsageError(f"-h is {values['h']}, which is no multiple of -h_k={heads}. Use an -h_k that divides it.")
    return values | {
        "h_k": heads,
        "d_v": size,
        "scale": scale or 1 / math.sqrt(values["d"]),
        "has_scale": bool(scale),
        "init": 1,
        "data": methods[values["init"]],
        "random": np.random.default_rng(values["seed"] or None),
        "notes": ["-timer=cpu has no effect: a GPU's time is read on the GPU."] * (values["timer"] == "cpu"),
    }


def _sequences(values: Values, flags: Sequence[str], listed: int) -> Values:
    """In group mode, at least `listed` sequences are as long as the flags say, and the rest on average."""
    batch, is_grouped = values["b"], values["mode"] == "group"
    for name in flags:
        if len(values[name]) > (batch if is_grouped else 1):
            remedy = f"there are -b={batch} sequences" if is_grouped else "batch mode takes one. Add -mode=1"
            raise UsageError(f"-{name} lists {len(values[name])} lengths, but {remedy}.")
    longest = max(len(values[name]) for name in flags)
    queries, keys, room = ((values[x] + values[x][-1:] * batch)[:batch] for x in ("s", "s_k", "s_kpad"))
    keys = [own if own >= 0 else other for own, other in zip(keys, queries, strict=True)]
    is_padded = max(room) >= 0
    for own, most in zip(keys, room, strict=True):
        if is_padded and own > most:
            raise UsageError(
                f"-s_kpad leaves room for {most} keys, but that sequence has {own}. Make it at least that."
            )
    given = longest if longest > 1 else listed
    if is_grouped and given < batch:
        queries[given:] = _scattered(queries[-1], batch - given, math.inf, values["random"])
        keys[given:] = _scattered(keys[-1], batch - given, room[-1] if is_padded else math.inf, values["random"])
    return {"queries": queries, "keys": keys, "room": room if is_padded else []}


def _scattered(mean: int, count: int, most: float, random: np.random.Generator) -> list[int]:
    """Lengths with exactly this mean that stray by about its root, as CK's do."""
    reach = max(min(mean - 1, most - mean), 0)
    shifts = np.clip(np.rint(random.normal(0, math.sqrt(mean), count // 2)), -reach, reach).astype(int)
    return random.permutation(mean + np.concatenate([shifts, -shifts, np.zeros(count % 2, int)])).tolist()
