"""Names, text, bytes and index expressions, as they are written in both C and C++."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Iterable, Mapping, Sequence

from ck_mlir.errors import OperandError
from ck_mlir.symbolic import Atom, Index

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
concept const const_cast consteval constexpr constinit continue contract_assert decltype default delete do double
dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace new
noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
_SMALL_MACROS = "complex errno h_errno i386 imaginary linux math_errhandling noreturn stderr stdin stdout unix"
_RESERVED = frozenset((_KEYWORDS + _SMALL_MACROS).split())
# What may be a type or a macro: a name that ends in _t, has a capital, or starts as the members of POSIX's structs do.
_DOUBTFUL = re.compile(r"_t$|[A-Z]|^(?:sa|si|sigev|st|sched)_")
_FUNCTIONS = {"//": "quotient", "%": "remainder", "^": "xor", "min": "min", "max": "max"}


def identifiers(names: Sequence[str]) -> list[str]:
    """A different identifier for each name, which is the name itself wherever that is safe."""
    wanted = []
    for name in names:
        plain = "_".join(re.findall(r"[A-Za-z0-9]+", name))
        plain = plain if plain[:1].isalpha() else f"x{plain}"
        wanted.append(plain + "_" * bool(plain in _RESERVED or _DOUBTFUL.search(plain)))
    chosen: list[str] = []
    for name, plain in zip(names, wanted, strict=True):
        others = (f"{plain.rstrip('_')}_{number}_" for number in itertools.count(2))
        is_free = plain not in chosen and (plain == name or plain not in names)
        chosen.append(plain if is_free else next(x for x in others if x not in chosen and x not in wanted))
    return chosen


def comment(text: str) -> str:
    """Text for one line of a block comment, with nothing that could end it or be read as a trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", re.sub(r"[^ -\[\]-~]", "?", text))


def string(text: str) -> str:
    return '"' + "".join(chr(x) if bytes([x]).isalnum() or x == ord("_") else f"\\{x:03o}" for x in text.encode()) + '"'


def integer(value: int) -> str:
    if not (isinstance(value, int) and abs(value) < 2**63):
        raise OperandError(f"this kernel counts to {value!r}, and a header counts in 64 bits. Make it smaller.")
    return str(value)


def braced(items: Iterable[str]) -> str:
    """An initializer, which may not be empty."""
    return "{" + (", ".join(items) or "0") + "}"


def words(data: bytes) -> str:
    """The initializer of 64-bit words that hold these bytes and then a zero. Bytes would take longer to compile."""
    values = [f"{x:#x}u," for (x,) in struct.iter_unpack("<Q", data + bytes(8 - len(data) % 8))]
    return "\n".join("".join(values[i : i + 6]) for i in range(0, len(values), 6))


class Arithmetic:
    """The statements of one C block. They call kernel.h.in's functions, which report an overflow in `*overflow`."""

    def __init__(self, prefix: str, variables: Mapping[str, str]) -> None:
        self.statements: list[str] = []
        self._prefix, self._known = prefix, dict(variables)

    def value(self, x: Index) -> str:
        terms = [
            self._fold("times", [integer(factor)] * (factor != 1 or not monomial) + list(map(self._atom, monomial)))
            for monomial, factor in x.ordered_terms()
        ]
        return self._fold("plus", terms or ["0"])

    def _fold(self, function: str, operands: Sequence[str]) -> str:
        """In halves, since compilers limit how deeply brackets nest."""
        if len(operands) == 1:
            return operands[0]
        first, second = (
            self._fold(function, x) for x in (operands[: len(operands) // 2], operands[len(operands) // 2 :])
        )
        return f"{self._prefix}{function}({first}, {second}, overflow)"

    def _atom(self, atom: Atom) -> str:
        if atom.text not in self._known:
            call = f"{self._prefix}{_FUNCTIONS[atom.function]}({', '.join(map(self.value, atom.arguments))})"
            self._known[atom.text] = name = f"t{len(self.statements)}"
            self.statements.append(f"const int64_t {name} = {call};")
        return self._known[atom.text]
