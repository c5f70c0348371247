import pytest

import ck_mlir as ck
from ck_mlir import declarations, mlir

DEEP = 50_000


def with_note(attribute, aliases=()):
    function = (
        f"func.func @f(%a: tensor<4xf32> {{ck.note = {attribute}}}) -> tensor<4xf32> {{ return %a : tensor<4xf32> }}"
    )
    return "\n".join([*aliases, function])


def chain(count, uses):
    return with_note(
        f"#a{count}", ["#a0 = [1]", *(f"#a{i + 1} = [{', '.join([f'#a{i}'] * uses)}]" for i in range(count))]
    )


REFUSED = {
    "arrays": (with_note("[" * DEEP + "]" * DEEP), "deep; the limit is 100"),
    "types": (with_note("tuple<" * DEEP + ">" * DEEP), "deep; the limit is 100"),
    "arrows that look like brackets": (with_note("tuple<() -> f32, " * DEEP + "f32" + ">" * DEEP), "deep"),
    "brackets closed in strings": (with_note('["]", ' * DEEP + "1" + "]" * DEEP), "deep"),
    "signs": (with_note(f"affine_map<(d0) -> ({'- ' * DEEP}d0)>"), "deep"),
    "remainders": (with_note(f"affine_map<(d0)[s0] -> (d0{' mod s0' * DEEP})>"), "deep"),
    "axes": (with_note(f"tensor<{'1x' * DEEP}f32>"), "deep"),
    "a chain of aliases": (chain(5000, 1), "deep"),
    "aliases that double": (chain(60, 2), "with its aliases written out; the limit is 4194304"),
    "many aliases": (with_note(1, (f"#a{i} = 1" for i in range(20_000))), "more than 10000 aliases"),
    "length": (with_note(1) + " " * 2**22, "the limit is 4194304"),
    "a lone surrogate": (with_note('"\ud800"'), "not UTF-8"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_text_past_a_limit_is_refused(case):
    text, message = REFUSED[case]
    with pytest.raises(ck.CompileError, match=message):
        ck.compile(text, "gfx942")


def test_text_within_the_limits_is_read():
    texts = with_note("[" * 90 + "]" * 90), chain(90, 1), chain(10, 2), with_note(f'"{"[" * DEEP}"') + "//" + "(" * DEEP
    for text in texts:
        with mlir.context():
            assert declarations.read_signature(mlir.only_function(mlir.parse(text))).inputs
