"""The text of a function as it is written, with its arguments and the tensors that are in scope."""

import itertools
import random
from contextlib import contextmanager
from dataclasses import dataclass

FLOATS = {"f32": 10, "f16": 5, "bf16": 3, "f64": 2}  # and how often each is drawn
FP8 = ("f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "f8E5M2FNUZ")
INTEGERS = {"i32": 4, "i8": 3, "i16": 1, "i64": 1}
SIZES = {1: 3, 2: 3, 3: 3, 4: 3, 5: 2, 7: 2, 8: 3, 9: 1, 12: 1, 16: 3, 17: 1, 24: 1, 32: 2, 33: 1}


def is_float(element):
    return element[0] != "i"


def bits(element):
    return 64 if element == "index" else 8 if element in FP8 else int(element.lstrip("bfi"))


class RunTime(int):
    """A size that the types leave open. Its value is the one that the program is run with."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    element: str

    @property
    def type(self):
        return tensor_type(self.shape, self.element)

    @property
    def rank(self):
        return len(self.shape)

    def __str__(self):
        return self.name


def tensor_type(shape, element):
    return f"tensor<{''.join('?x' if isinstance(n, RunTime) else f'{n}x' for n in shape)}{element}>"


def listed(items):
    return ", ".join(map(str, items))


def typed(*tensors):
    return f"{listed(tensors)} : {listed(x.type for x in tensors)}"


@dataclass(frozen=True)
class Argument:
    name: str
    element: str
    shape: tuple | None = None  # None for a scalar
    strides: tuple = ()
    role: str = "input"
    is_plain: bool = False

    @property
    def declaration(self):
        if self.shape is None:
            return f"{self.name}: {self.element}"
        if self.is_plain:
            return f"{self.name}: {tensor_type(self.shape, self.element)}"
        shape = [f'"n{n}"' if isinstance(n, RunTime) else n for n in self.shape]
        strides = [f'"{self.name[1:]}s{i}"' if isinstance(n, RunTime) else n for i, n in enumerate(self.strides)]
        notes = [f"ck.strides = [{listed(strides)}]"] * bool(strides)
        notes += [f"ck.shape = [{listed(shape)}]"] * any(isinstance(n, RunTime) for n in self.shape)
        notes += [f'ck.role = "{self.role}"'] * (self.role != "input")
        return f"{self.name}: {tensor_type(self.shape, self.element)}" + f" {{{listed(notes)}}}" * bool(notes)


class Writer(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.lines, self.arguments, self.tensors, self.scalars = [], [], [], []
        self._numbers, self._depth = itertools.count(), 1
        self.has_run_time_sizes = self.chance(0.2)
        self.is_plain = False  # whether its inputs have no attributes, as other tools write them
        self.is_reordered = False  # whether its kernel may compute in an order that only finite numbers allow
        self.sizes = SIZES
        self.oddness = 1.0  # scales the chances of the steps that `tiled` has no code for

    def chance(self, probability):
        return self.random() < probability

    def pick(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def some_element(self):
        return self.choice(FP8) if self.chance(0.03) else self.pick(FLOATS if self.chance(0.7) else INTEGERS)

    def some_size(self, most=33):
        limit = most if most < max(SIZES) else max(self.sizes)
        size = 0 if self.chance(0.006) else self.pick({n: weight for n, weight in self.sizes.items() if n <= limit})
        return self.perhaps_open(size)

    def perhaps_open(self, size):
        return RunTime(size) if self.has_run_time_sizes and self.chance(0.5) else size

    def fresh(self, stem="v"):
        return f"%{stem}{next(self._numbers)}"

    def line(self, text):
        self.lines.append("  " * self._depth + text)

    def define(self, text):
        self.line(f"{(name := self.fresh())} = {text}")
        return name

    def tensor(self, text, shape, element):
        """Define a tensor. `{}` in the text stands for its type."""
        return Tensor(self.define(text.replace("{}", tensor_type(shape, element))), tuple(shape), element)

    @contextmanager
    def region(self, opening, closing="}"):
        self.line(opening)
        self._depth += 1
        in_scope = len(self.tensors), len(self.scalars)
        yield
        del self.tensors[in_scope[0] :], self.scalars[in_scope[1] :]
        self._depth -= 1
        self.line(closing)

    def index(self, number):
        return self.define(f"arith.constant {int(number)} : index")

    def extent(self, size):
        """A run-time size as a value. Equal sizes share a name, and some argument has each."""
        for x in (*self.arguments, *self.tensors):
            for axis, n in enumerate(x.shape or ()):
                if isinstance(n, RunTime) and n == size:
                    return self.define(f"tensor.dim {x.name}, {self.index(axis)} : {tensor_type(x.shape, x.element)}")
        self.argument((size,), "f32")
        return self.extent(size)

    def mixed(self, sizes):
        return listed(self.extent(n) if isinstance(n, RunTime) else n for n in sizes)

    def open_sizes(self, shape):
        return listed(self.extent(n) for n in shape if isinstance(n, RunTime))

    def empty(self, shape, element):
        return self.tensor(f"tensor.empty({self.open_sizes(shape)}) : {{}}", shape, element)

    def argument(self, shape, element, role="input"):
        if self.is_plain:
            self.arguments.append(Argument(self.fresh("a"), element, tuple(shape), is_plain=True))
            return Tensor(self.arguments[-1].name, tuple(shape), element)
        order, is_open = list(range(len(shape))), any(isinstance(n, RunTime) for n in shape)
        if self.chance(0.25):
            self.shuffle(order)
        has_gaps = self.chance(0.15)
        strides, stride, is_known = [0] * len(shape), self.choice([1, 1, 2]) if has_gaps else 1, True
        for axis in reversed(order):
            strides[axis] = stride if is_known else RunTime(stride)
            stride *= max(shape[axis], 1) + (self.choice([0, 1, 8]) if has_gaps else 0)
            is_known &= not isinstance(shape[axis], RunTime) and not (self.has_run_time_sizes and self.chance(0.2))
        is_default = order == sorted(order) and not (has_gaps or is_open or self.has_run_time_sizes)
        argument = Argument(self.fresh("a"), element, tuple(shape), () if is_default else tuple(strides), role)
        self.arguments.append(argument)
        return Tensor(argument.name, argument.shape, element)

    def scalar_argument(self, element):
        self.arguments.append(Argument(self.fresh("s"), element))
        return self.arguments[-1].name
