"""Ops that MLIR or IREE has renamed or removed, which the parser no longer knows. Lines keep their numbers."""

from __future__ import annotations

import re
from collections.abc import Callable

from ck_mlir.errors import CompileError
from ck_mlir.text_limits import STRING_OR_COMMENT

_ELEMENTWISE = (
    "add|sub|mul|div_unsigned|div|max|min|powf|select|"
    "exp|log|abs|ceil|floor|negf|reciprocal|round|sqrt|rsqrt|square|tanh|erf"
)
_DISPATCH = r"tensor\.load|tensor\.store|tensor|workload\.ordinal|workgroup_count_from_(?:slice|dag_root)"
_TYPES = r":\s*tensor<[^>]*>\s*into\s*tensor<((?:\d+x)+)"  # of an expand_shape whose result has fixed sizes
_UNCHANGED_SCORES = r"\1 { ^bb0(%ck.score: f32): iree_linalg_ext.yield %ck.score : f32 }"


def _transposed(match: re.Match[str]) -> str:
    batch, b = match[1] or "", "b, " * bool(match[1])
    subscripts = ("k, m", "k, n", "m, n") if match[2] == "a" else ("m, k", "n, k", "m, n")
    maps = ", ".join(f"affine_map<({b}m, n, k) -> ({b}{x})>" for x in subscripts)
    return f"linalg.{batch}matmul indexing_maps = [{maps}]"


def _elementwise(match: re.Match[str]) -> str:
    return f"linalg.elementwise <{match[1]}{'_signed' * (match[1] in ('max', 'min'))}>"


def _with_output_shape(match: re.Match[str]) -> str:
    return f"{match[1]}output_shape [{match[3].rstrip('x').replace('x', ', ')}] {match[2]}"


def _with_properties(match: re.Match[str]) -> str:
    """Of an attention's attributes, only its maps say what it computes."""
    maps = re.search(r"indexing_maps\s*=\s*\[[^]]*\]", match[1])
    lines = match[0].count("\n") - (maps[0].count("\n") if maps else 0)
    return f"iree_linalg_ext.attention <{{{maps[0]}}}>" + "\n" * lines if maps else match[0]


# Each old spelling, and today's.
_RENAMED: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"linalg\.(batch_)?matmul_transpose_([ab])\b": _transposed,
    rf"linalg\.({_ELEMENTWISE})\b(?!\.)": _elementwise,
    r"linalg\.elementwise\s+kind\s*=\s*#linalg\.elementwise_kind<(\w+)>": r"linalg.elementwise <\1>",
    r"linalg\.elemwise_(?:un|bin)ary\s*\{\s*fun\s*=\s*#linalg\.\w+<(\w+)>\s*\}": r"linalg.elementwise <\1>",
    r"tensor\.(pack|unpack)\b": r"linalg.\1",
    rf"(tensor\.expand_shape\s+%[\w$.#-]+\s*\[[][\d,\s]*\]\s*)({_TYPES})(?!\?)(?=[a-z])": _with_output_shape,
    r"arith\.(max|min)f\b": r"arith.\1imumf",
    rf"flow\.dispatch\.({_DISPATCH})\b": r"iree_tensor_ext.dispatch.\1",
    r"iree_linalg_ext\.attention\s*\{([^%]{0,5000}?)\}\s*(?=ins\b)": _with_properties,
    r"(iree_linalg_ext\.attention\b[^%]{0,5000}%[^)]{0,5000}\)\s*outs\s*\([^)]{0,5000}\))(?=\s*->)": _UNCHANGED_SCORES,
    r"iree_linalg_ext\.map_scatter\b": "iree_linalg_ext.map_store",
}
# Those whose operands changed too, and what to write for each.
_REMOVED = {
    r"linalg\.init_tensor\b": "tensor.empty(), with the run-time sizes as its operands",
    r"linalg\.elemwise_(?:un|bin)ary\b": "linalg.elementwise <add>, or another kind, on tensors of one type",
    r"linalg\.pad_tensor\b": "tensor.pad",
    r"linalg\.tensor_(?:collapse|expand)_shape\b": "tensor.collapse_shape or tensor.expand_shape",
}
_REFUSED = {
    **{old: f"which MLIR has removed. Write {new}." for old, new in _REMOVED.items()},
    # Such a kernel's other ops are often too old to parse, and that would be the wrong complaint.
    r"gpu\.thread_id\b": "so it is a kernel for one thread already. Pass linalg on tensors that computes the same.",
}
_NAME_STARTS = r"(?<![\w$.#%@-])"
# The attributes that steer IREE's own code generation. Their syntax changes from release to release.
_TUNING = re.compile(r"#iree_(?:codegen|gpu|cpu)\.(?:lowering_config|translation_info|compilation_info)\s*<")
_BRACKET = re.compile(r"->|[<>]")


def modernized(text: str) -> tuple[str, list[str]]:
    """The text in today's spelling, and what a user should know."""
    for old, new in _RENAMED.items():
        text = _in_code(old, new, text)
    for old, reason in _REFUSED.items():
        _in_code(old, _refusing(reason), text)
    plain = _without_tuning(text)
    return plain, ["IREE's lowering configs in it are ignored; a schedule takes their place."] * (plain != text)


def _in_code(old: str, new: str | Callable[[re.Match[str]], str], text: str) -> str:
    """`re.sub` on whole names, outside of strings and comments."""

    def replacement(match: re.Match[str]) -> str:
        if match["kept"] is not None:
            return match[0]
        return match.expand(new) if isinstance(new, str) else new(match)

    return re.sub(f"{_NAME_STARTS}{old}|(?P<kept>{STRING_OR_COMMENT})", replacement, text)


def _refusing(reason: str) -> Callable[[re.Match[str]], str]:
    def refuse(match: re.Match[str]) -> str:
        line = match.string.count("\n", 0, match.start()) + 1
        raise CompileError(f"line {line} has {match[0]}, {reason}")

    return refuse


def _without_tuning(text: str) -> str:
    """Each such attribute becomes an empty one."""
    code = re.sub(STRING_OR_COMMENT, lambda match: " " * len(match[0]), text)
    parts, end = [], 0
    while found := _TUNING.search(code, end):
        parts.append(text[end : found.start()])
        depth, end = 1, found.end()
        while depth and (bracket := _BRACKET.search(code, end)):
            depth, end = depth + {"<": 1, ">": -1, "->": 0}[bracket[0]], bracket.end()
        parts.append("unit" + "\n" * text.count("\n", found.start(), end))
    return "".join([*parts, text[end:]])
