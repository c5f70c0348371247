"""The manifest's expressions mean the same to us and to Python, and reading one runs nothing."""

import pytest

from ck_mlir.artifacts import expressions
from ck_mlir.symbolic import ceil_div, index, maximum, minimum


@pytest.mark.parametrize("names", [("m", "n"), ("True", "if"), ("min", "max"), ("None", "None_"), ("e1", "x")])
def test_what_is_written_is_read_back(names):
    m, n = map(index, names)
    value, sizes = (
        minimum(ceil_div(m, 64) * maximum(n - 3, 1), 304) + m % 7 - 2 * n,
        dict(zip(names, (200, 5), strict=True)),
    )
    plain = expressions.plain_names(names)
    text, renamed = expressions.write(value, plain), {plain[name]: size for name, size in sizes.items()}
    assert eval(text, dict(renamed)) == expressions.read(text, renamed).evaluate(renamed) == 8 + 4 - 10
    assert expressions.read(value.text, names) == value  # as version 1 wrote it


@pytest.mark.parametrize(
    "text",
    [
        "print(1, 2)",
        "m.real",
        "unknown",
        "2 ** m",
        "1.5",
        "'m'",
        "-" * 10_000 + "m",
        "(" * 5000 + "m" + ")" * 5000,
        "m + " * 10_000 + "1",
        "*".join(f"(m // {i} + 1)" for i in range(2, 60)),
    ],
    ids=lambda text: text[:12],
)
def test_anything_else_is_refused(text):
    with pytest.raises((ValueError, SyntaxError)):
        expressions.read(text, ["m"])
