"""Functions of small whole numbers, written as linalg and computed by numpy side by side."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

COMBINE = {"addf": np.add, "mulf": np.multiply, "maximumf": np.maximum, "minnumf": np.fmin}


def tensor_type(shape):
    return f"tensor<{''.join(f'{size}x' for size in shape)}f32>"


@dataclass
class Tensor:
    name: str
    data: np.ndarray

    @property
    def shape(self):
        return self.data.shape

    @property
    def type(self):
        return tensor_type(self.shape)

    def __str__(self):
        return f"{self.name} : {self.type}"


class Chain:
    def __init__(self, random):
        self.random, self.arguments, self._lines = random, [], []
        self._names = (f"%t{i}" for i in itertools.count())

    def text(self, *results):
        types = ", ".join(x.type for x in results)
        end = f"return {', '.join(x.name for x in results)} : {types}"
        head = f"func.func @f({', '.join(map(str, self.arguments))}) -> ({types}) {{"
        return "\n".join([head, *self._lines, end, "}"])

    def _op(self, text, data=None):
        result = Tensor(next(self._names), np.asarray(data, np.float32))
        self._lines.append(f"{result.name} = {text.replace('RESULT', result.type)}")
        return result

    def argument(self, *shape):
        self.arguments.append(Tensor(next(self._names), self.random.integers(-4, 5, shape).astype(np.float32)))
        return self.arguments[-1]

    def filled(self, shape, number):
        return self._op(f"arith.constant dense<{number}.0> : RESULT", np.full(shape, number))

    def matmul(self, a, b, start=None):
        start = start or self.filled((*a.shape[:-1], b.shape[-1]), 0)
        name = "matmul" if a.data.ndim == 2 else "batch_matmul"
        text = f"linalg.{name} ins({a.name}, {b.name} : {a.type}, {b.type}) outs({start}) -> RESULT"
        return self._op(text, start.data + a.data @ b.data)

    def combine(self, name, x, y):
        return self._op(f"arith.{name} {x.name}, {y.name} : RESULT", COMBINE[name](x.data, y.data))

    def reduce(self, name, x, axes, start):
        data = COMBINE[name](start.data, COMBINE[name].reduce(x.data, tuple(axes)))
        return self._op(f"linalg.reduce {{ arith.{name} }} ins({x}) outs({start}) dimensions = {list(axes)}", data)

    def transpose(self, x, axes):
        data = x.data.transpose(axes)
        return self._op(f"linalg.transpose ins({x}) outs({self.filled(data.shape, 0)}) permutation = {axes}", data)

    def broadcast(self, x, axis, size):
        data = np.repeat(np.expand_dims(x.data, axis), size, axis)
        return self._op(f"linalg.broadcast ins({x}) outs({self.filled(data.shape, 0)}) dimensions = [{axis}]", data)

    def collapse(self, x, axis):
        shape = (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
        groups = _pair(axis, len(x.shape))
        return self._op(f"tensor.collapse_shape {x.name} {groups} : {x.type} into RESULT", x.data.reshape(shape))

    def expand(self, x, axis, outer):
        shape = [*x.shape[:axis], outer, x.shape[axis] // outer, *x.shape[axis + 1 :]]
        text = f"tensor.expand_shape {x.name} {_pair(axis, len(shape))} output_shape {shape} : {x.type} into RESULT"
        return self._op(text, x.data.reshape(shape))

    def slice(self, x, *slices):
        return self._op(f"tensor.extract_slice {x.name}{_slices(slices)} : {x.type} to RESULT", x.data[slices])

    def insert_slice(self, part, whole, *slices):
        data = whole.data.copy()
        data[slices] = part.data
        text = f"tensor.insert_slice {part.name} into {whole.name}{_slices(slices)} : {part.type} into RESULT"
        return self._op(text, data)

    def insert(self, number, x, at):
        data, scalar = x.data.copy(), self._op(f"arith.constant {number}.0 : f32")
        data[tuple(at)] = number
        places = ", ".join(self._op(f"arith.constant {i} : index").name for i in at)
        return self._op(f"tensor.insert {scalar.name} into {x.name}[{places}] : RESULT", data)

    def pad(self, x, low, high, number):
        arguments = ", ".join(f"%i{axis}: index" for axis in range(len(low)))
        region = f"{{ ^bb0({arguments}): tensor.yield {self._op(f'arith.constant {number}.0 : f32').name} : f32 }}"
        data = np.pad(x.data, list(zip(low, high, strict=True)), constant_values=number)
        return self._op(f"tensor.pad {x.name} low{low} high{high} {region} : {x.type} to RESULT", data)

    def concat(self, axis, *parts):
        names, types = ", ".join(x.name for x in parts), ", ".join(x.type for x in parts)
        data = np.concatenate([x.data for x in parts], axis)
        return self._op(f"tensor.concat dim({axis}) {names} : ({types}) -> RESULT", data)

    def roll(self, x, axis, shift):
        at, size = [f"%i{i}" for i in range(x.data.ndim)], x.shape[axis]
        text = f"""tensor.generate {{ ^bb0({", ".join(f"{i}: index" for i in at)}):
          %from = affine.apply affine_map<(i) -> ((i - {shift}) mod {size})>({at[axis]})
          %x = tensor.extract {x.name}[{", ".join([*at[:axis], "%from", *at[axis + 1 :]])}] : RESULT
          tensor.yield %x : f32 }} : RESULT"""
        return self._op(text, np.roll(x.data, shift, axis))

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def rearranged(self, x):
        """After a random transpose, reshape or element-wise op: those that use each element once."""
        rank, step = x.data.ndim, self.random.integers(4)
        if step == 0 and rank > 1:
            return self.transpose(x, self.random.permutation(rank).tolist())
        if step == 1 and rank > 1:
            return self.collapse(x, self.pick(range(rank - 1)))
        if step == 2 and 0 < rank < 4:
            size = x.shape[axis := self.pick(range(rank))]
            return self.expand(x, axis, self.pick([n for n in range(1, size + 1) if size % n == 0]))
        return self.combine("addf", x, self.argument(*x.shape))

    def reduced(self, x):
        axes = sorted({self.pick(range(x.data.ndim)) for _ in range(self.pick([1, 1, 2]))}) if x.shape else []
        start = self.argument(*(size for axis, size in enumerate(x.shape) if axis not in axes))
        return self.reduce(self.pick(["addf", "maximumf", "minnumf"]), x, axes, start) if axes else x

    def placed(self, x, whole=None):
        """Inserted into a larger tensor, at a random offset and stride."""
        whole = whole or self.argument(*(size + self.pick([0, 1, size]) for size in x.shape))
        slices = []
        for size, room in zip(x.shape, whole.shape, strict=True):
            step = self.pick([1, 2]) if 2 * size <= room else 1
            start = self.pick(range(room - (size - 1) * step))
            slices.append(slice(start, start + (size - 1) * step + 1, step))
        return self.insert_slice(x, whole, *slices)

    def changed(self, x):
        """After any random op."""
        rank, step = x.data.ndim, self.random.integers(12)
        if rank == 0 or step > 8:
            return self.rearranged(x)
        axis = self.pick(range(rank))
        if step == 0 or x.data.size > 100:
            return self.slice(x, *(slice(self.pick(range(n)) // 2, n, self.pick([1, 2])) for n in x.shape))
        other = [self.pick([1, 2]) if i == axis else n for i, n in enumerate(x.shape)]
        return [
            lambda: self.pad(x, *self.random.integers(0, 2, (2, rank)).tolist(), self.pick([0, 3])),
            lambda: self.concat(axis, *[self.argument(*other), x, x][self.pick([0, 1]) :]),
            lambda: self.insert(9, x, [self.pick(range(n)) for n in x.shape]),
            lambda: self.placed(x),
            lambda: self.placed(self.argument(*(max(n // 2, 1) for n in x.shape)), x),
            lambda: self.combine("maximumf", x, self.roll(x, axis, 1)),
            lambda: self.broadcast(x, axis, 2),
            lambda: self.reduced(x),
        ][step - 1]()

    def product(self):
        batch = self.pick([(), (), (2,)])
        m, n, k = self.pick([1, 3, 4, 6]), self.pick([1, 2, 4, 6]), self.pick([1, 3])
        start = self.argument(*batch, m, n) if self.pick([0, 1]) else None
        return self.matmul(self.argument(*batch, m, k), self.argument(*batch, k, n), start)

    def repeat(self, step, x, most):
        for _ in range(self.random.integers(most + 1)):
            x = step(x)
        return x


def _pair(axis, rank):
    return [[i, i + 1] if i == axis else [i] for i in range(rank) if i != axis + 1]


def _slices(slices):
    ranges = [range(x.start or 0, x.stop, x.step or 1) for x in slices]
    return f"{[x.start for x in ranges]} {[len(x) for x in ranges]} {[x.step for x in ranges]}"
