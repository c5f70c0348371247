"""A program is a few steps, each of which takes a recent tensor, and an ending that returns some of them."""

import functools
import math
from dataclasses import dataclass

from programs import control, families, movement, products, scalars, structured
from programs.writer import Argument, RunTime, Writer, is_float, listed

_MOST_ELEMENTS, _MOST_FOR_TILED = 6000, 120_000
_BEFORE = {
    structured.elementwise: 10,
    structured.named_elementwise: 5,
    structured.transpose: 3,
    structured.broadcast: 2,
    structured.gather: 2,
    movement.extract_slice: 4,
    movement.pad: 4,
    movement.collapse: 2,
    movement.expand: 2,
}
_PRODUCTS = {products.named_product: 5, products.product: 5, products.windowed: 4}
_AFTER = _BEFORE | {structured.reduction: 6, movement.insert_slice: 3, movement.insert: 1}
_ANY = {
    **_AFTER,
    **dict.fromkeys(_PRODUCTS, 2),
    **dict.fromkeys([structured.softmax, structured.spread, movement.generate, movement.reshape, movement.cast], 1),
    **dict.fromkeys([movement.overwrite_part, movement.extract, movement.concat], 2),
    **dict.fromkeys([movement.pack, control.repeat, control.row_by_row, control.branch], 1.5),
}


@dataclass(frozen=True)
class Program:
    text: str
    arguments: list[Argument]  # inputs first
    is_reordered: bool = False  # see `Writer`


def _anything(w):
    if w.chance(0.35):  # a product, and what may be fused with it
        plan = [_BEFORE] * w.choice([0, 0, 1, 2]) + [_PRODUCTS] + [_AFTER] * w.choice([0, 1, 1, 2])
    else:
        plan = [_ANY] * w.choice([1, 1, 2, 2, 2, 3, 3, 4])
    rank = w.pick({0: 0.2, 1: 3, 2: 10, 3: 4, 4: 2})
    shape = [w.some_size(33 if rank < 3 else 9) for _ in range(rank)]
    if rank in (1, 2) and w.chance(0.06):
        shape[w.randrange(rank)] = w.choice([130, 257, 600] if rank == 1 else [70, 129, 300])
    return w.argument(shape, w.some_element()), plan


def generate(seed, for_tiled=False):
    w = Writer(seed)
    if for_tiled:
        w.has_run_time_sizes, w.oddness = w.chance(0.35), 0.1
        w.is_plain = w.has_run_time_sizes and w.chance(0.4)
    first, plan = (w.pick(families.FORMS) if for_tiled else _anything)(w)
    w.tensors.append(first)
    for steps in plan:
        _take_step(w, steps, _MOST_FOR_TILED if for_tiled else _MOST_ELEMENTS)
    results = [w.tensors[-1], *(w.choice(w.tensors) for _ in range(w.pick({0: 16, 1: 3, 2: 1})))]
    results = _ending(w, [structured.converted(w, x, "i8") if x.element == "i1" else x for x in results])
    arguments = sorted(w.arguments, key=lambda x: x.role != "input")
    declarations = listed(x.declaration for x in arguments)
    head = f"func.func @program{seed}({declarations}) -> ({listed(x.type for x in results)}) {{"
    return Program(
        "\n".join([head, *w.lines, f"  return {listed(results)} : {listed(x.type for x in results)}", "}", ""]),
        arguments,
        w.is_reordered,
    )


def _take_step(w, steps, most_elements):
    x = w.tensors[-1] if w.chance(0.9) else w.choice(w.tensors)
    for _ in range(20):
        lists = w.lines, w.arguments, w.tensors, w.scalars
        lengths = list(map(len, lists))
        y = w.pick(steps)(w, x)
        if y and y.rank <= 5 and math.prod(y.shape) <= most_elements:
            w.tensors.append(y)
            return
        for items, length in zip(lists, lengths, strict=True):
            del items[length:]


def _ending(w, results):
    """The results are allocated, or each has an argument with a role."""
    if w.is_plain or (not any(isinstance(n, RunTime) for x in results for n in x.shape) and w.chance(0.5)):
        return results
    return [_into_argument(w, x) for x in results]


def _into_argument(w, x):
    output, roll = functools.partial(w.argument, role="output"), w.random()
    if roll < 0.25 and x.element in ("f32", "f64", "f16", "i32"):
        old, axes = w.argument(x.shape, x.element, "accumulate"), structured.loops(range(x.rank))
        add = "arith.addf" if is_float(x.element) else "arith.addi"
        return structured.generic(w, [x], [old], [axes, axes], x.rank, lambda *e: [scalars.emit(w, add, e[::-1])])[0]
    if roll < 0.4 and x.rank:
        return movement.insert_slice(w, x, output)
    if roll < 0.6:
        return structured.elementwise(w, x, into=output(x.shape, x.element))
    into = output(x.shape, x.element)
    return structured.converted(w, x, x.element, into) if roll < 0.8 else x
