"""Per-thread code in Python's words: indices and masks become values, and `with` opens loops and branches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, scf

from ck_mlir import mlir, symbolic
from ck_mlir.mlir import Value
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.symbolic import Atom, Index, Lookup, Mask, Monomial, Varies, index

_INSTRUCTIONS = {
    "//": "arith.divui",
    "%": "arith.remui",
    "^": "arith.xori",
    "min": "arith.minsi",
    "max": "arith.maxsi",
}


@dataclass
class Loop:
    """Inside the loop, `values` are carried in and may be replaced. After it, they are its results."""

    index: Index
    values: list[Value] = field(default_factory=list)


class Cell:
    """A non-negative index that can be reassigned, across loops and branches."""

    def __init__(self, builder: Builder, value: Index | int) -> None:
        self._builder = builder
        self._memory = llvm.alloca(ir.Type.parse("!llvm.ptr"), builder.integer(1), mlir.integer(32))
        self.set(value)

    def get(self) -> Index:
        return self._builder.bind(llvm.load(mlir.integer(32), self._memory), Varies.TILE)

    def set(self, value: Index | int) -> None:
        llvm.store(self._builder.integer(value), self._memory)


class Builder:
    """Coordinates and counters are 32 bits wide. Only a finished offset is ever computed in 64."""

    def __init__(self, read: Callable[[Lookup], Value] | None = None) -> None:
        """`read` loads what an index looks up. Code for the host has none."""
        self._read = read
        self._scopes: list[dict[Hashable, Value]] = [{}]
        self._numbers = itertools.count()

    def define(self, key: Hashable, value: Value) -> Value:
        self._scopes[-1][key] = value
        return value

    def once(self, key: Hashable, build: Callable[[], Value] | None = None) -> Value:
        """The value that an enclosing scope has under `key`, built here if there is none."""
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        assert build is not None, f"{key} is not defined"
        return self.define(key, build())

    def bind(self, value: Value, varies: Varies, high: int = MAX_EXTENT) -> Index:
        """An index that stands for a non-negative i32."""
        name = f"_v{next(self._numbers)}"
        self.define(name, value)
        return symbolic.variable(name, min(high, MAX_EXTENT), varies)

    def settle(self, x: Index, high: int = MAX_EXTENT) -> Index:
        """Compute a non-negative `x` here, and go on with a plain variable."""
        return x if x.is_constant else self.bind(self.integer(x), x.varies, min(x.high, high))

    def select(self, mask: Mask, x: Index, y: Index) -> Index:
        if mask.is_always:
            return x
        chosen = arith.select(self.test(mask), self.integer(x), self.integer(y))
        return self.bind(chosen, x.varies | y.varies | mask.varies, max(x.high, y.high))

    def integer(self, x: Index | int, bits: int = 32) -> Value:
        terms = index(x).ordered_terms() or [((), 0)]

        def first(count: int) -> Value:
            last = self._term(*terms[count - 1], bits)
            return last if count == 1 else self.once((bits, *terms[:count]), lambda: arith.addi(first(count - 1), last))

        return first(len(terms))

    def _term(self, monomial: Monomial, factor: int, bits: int) -> Value:
        def build() -> Value:
            factors = [self._atom(atom, bits) for atom in sorted(monomial, key=lambda atom: atom.varies)]
            if factor != 1 or not factors:
                wrapped = (factor + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
                factors.insert(0, mlir.constant(wrapped, mlir.integer(bits)))
            return functools.reduce(arith.muli, factors)

        return self.once((bits, (monomial, factor)), build)

    def _atom(self, atom: Atom, bits: int) -> Value:
        if bits == 64:
            return (arith.extui if atom.low >= 0 else arith.extsi)(mlir.integer(64), self._atom(atom, 32))
        if not atom.function:
            return self.once(atom.text)
        if isinstance(atom, Lookup):
            assert self._read, f"{atom.text} is not known on the host"
            return self.once(atom.text, functools.partial(self._read, atom))
        if atom.function in ("//", "%") and _is_by_size(*atom.arguments):
            return self.once(atom.text, lambda: self._divided(*atom.arguments)[atom.function == "%"])
        if atom.function == "%" and atom.arguments[1].is_constant and int(atom.arguments[1]).bit_count() > 1:
            # IREE folds some remainders wrongly, as vectors.py explains. This form serves on the host too.
            whole, divisor = map(self.integer, atom.arguments)
            return self.once(atom.text, lambda: arith.subi(whole, arith.muli(arith.divui(whole, divisor), divisor)))
        return self.once(
            atom.text,
            lambda: mlir.create(_INSTRUCTIONS[atom.function], mlir.integer(32), *map(self.integer, atom.arguments)),
        )

    def _divided(self, whole: Index, size: Index) -> tuple[Value, Value]:
        """By a reciprocal. LLVM would never move a division out of a loop, as it may trap."""
        x, divisor, one = self.integer(whole), self.integer(size), self.integer(1)
        estimate = _high_product(x, self.once(("reciprocal", size), lambda: _reciprocal(arith.maxui(divisor, one))))
        rest = arith.subi(x, arith.muli(estimate, divisor))
        is_short = arith.cmpi(arith.CmpIPredicate.uge, rest, divisor)
        quotient = arith.select(is_short, arith.addi(estimate, one), estimate)
        return quotient, arith.select(is_short, arith.subi(rest, divisor), rest)

    def test(self, mask: Mask) -> Value:
        def below(position: Index, extent: Index) -> Value:
            return arith.cmpi(arith.CmpIPredicate.ult, self.integer(position), self.integer(extent))

        if mask.is_always:
            return mlir.constant(-1, mlir.integer(1))
        *earlier, last = sorted(mask.tests, key=lambda test: test[0].varies)
        if earlier:
            return self.once(mask, lambda: arith.andi(self.test(Mask(tuple(earlier))), self.test(Mask((last,)))))
        return self.once(mask, lambda: below(*last))

    @contextmanager
    def _inside(self, block: ir.Block) -> Iterator[None]:
        self._scopes.append({})
        with ir.InsertionPoint(block):
            yield
        self._scopes.pop()

    @contextmanager
    def loop(
        self,
        start: Index | int,
        stop: Index | int,
        step: Index | int = 1,
        carry: Sequence[Value] = (),
        varies: Varies = Varies.STEP,
        unroll: int = 1,
    ) -> Iterator[Loop]:
        op = scf.ForOp(self.integer(start), self.integer(stop), self.integer(step), list(carry))
        setting = "disable = true" if unroll == 1 else f"count = {unroll} : i32"
        op.attributes["loop_annotation"] = mlir.attribute(f"#llvm.loop_annotation<unroll = <{setting}>>")
        with self._inside(op.body):
            counter = self.bind(op.induction_variable, varies, max(index(stop).high - 1, 0))
            loop = Loop(counter, list(op.inner_iter_args))
            yield loop
            mlir.effect("scf.yield", *loop.values)
        loop.values = list(op.results)

    @contextmanager
    def when(self, mask: Mask) -> Iterator[None]:
        if mask.is_always:
            yield
            return
        with self._inside(scf.IfOp(self.test(mask)).then_block):
            yield
            mlir.effect("scf.yield")

    def unless(self, mask: Mask, values: Sequence[Value], otherwise: Callable[[], Sequence[Value]]) -> list[Value]:
        """`values` where the mask holds. Where it fails, those that `otherwise` builds."""
        op = scf.IfOp(self.test(mask), [x.type for x in values], has_else=True)
        for block, build in ((op.then_block, lambda: values), (op.else_block, otherwise)):
            with self._inside(block):
                mlir.effect("scf.yield", *build())
        return list(op.results)

    def branch(self, mask: Mask, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        op = scf.IfOp(self.test(mask), has_else=True)
        for block, build in ((op.then_block, then), (op.else_block, otherwise)):
            with self._inside(block):
                build()
                mlir.effect("scf.yield")


def _is_by_size(whole: Index, divisor: Index) -> bool:
    """Whether each thread divides something of its own by what is known only at run time."""
    is_fixed = not divisor.is_constant and divisor.varies == Varies.NEVER
    return is_fixed and whole.low >= 0 and Varies.THREAD in whole.varies


def _reciprocal(divisor: Value) -> Value:
    """2^32 / divisor, too low by less than 1.6. A number of up to 2^31 times it gives a quotient at most one short."""
    real = ir.F32Type.get()
    rough = arith.divf(
        mlir.constant(2**32 - 2**12, real), arith.uitofp(real, divisor), fastmath=arith.FastMathFlags.fast
    )
    low = arith.fptoui(divisor.type, rough)
    missing = arith.subi(mlir.constant(0, divisor.type), arith.muli(low, divisor))
    return arith.addi(low, _high_product(low, missing))  # a step of Newton's method


def _high_product(x: Value, y: Value) -> Value:
    wide = arith.muli(*(arith.extui(mlir.integer(64), value) for value in (x, y)))
    return arith.trunci(x.type, arith.shrui(wide, mlir.constant(32, wide.type)))
