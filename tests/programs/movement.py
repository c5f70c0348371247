"""Steps that move elements, and those that take a scalar out of a tensor."""

import math

from programs import scalars
from programs.structured import operand
from programs.writer import FLOATS, INTEGERS, RunTime, Tensor, is_float, listed, tensor_type


def _is_open(*sizes):
    return any(isinstance(n, RunTime) for n in sizes)


def _window(w, shape):
    """The text of a slice within that shape, and its shape, perhaps without its axes of size 1."""
    offsets, sizes, strides = [], [], []
    for n in shape:
        is_whole = not n or w.chance(0.4)
        stride, offset = (1, 0) if is_whole else (w.choice([1, 1, 1, 2, 3]), w.randrange(n))
        most = (n - offset - 1) // stride + 1
        sizes.append(n if is_whole else w.choice([most, w.randint(1, most)]))
        offsets.append(w.index(offset) if w.chance(0.1) or not n else offset)
        strides.append(stride)
    kept = [n for n in sizes if n != 1 or _is_open(n)] if w.chance(0.5) else sizes
    return f"[{listed(offsets)}] [{w.mixed(sizes)}] [{listed(strides)}]", kept


def extract_slice(w, x):
    window, shape = _window(w, x.shape)
    return w.tensor(f"tensor.extract_slice {x}{window} : {x.type} to {{}}", shape, x.element) if x.rank else None


def overwrite_part(w, x):
    window, shape = _window(w, x.shape)
    part = operand(w, shape, x.element)
    return (
        w.tensor(f"tensor.insert_slice {part} into {x}{window} : {part.type} into {{}}", x.shape, x.element)
        if x.rank
        else None
    )


def insert_slice(w, x, make=None):
    """Into a larger tensor, which `make` gives for a shape and an element type."""
    if not x.rank:
        return None
    strides, offsets = [w.choice([1, 1, 1, 2]) for _ in x.shape], [w.choice([0, 0, 1, 4]) for _ in x.shape]
    shape = [
        type(n)(offset + max(n, 1) * stride + w.choice([0, 0, 3]))
        for n, offset, stride in zip(x.shape, offsets, strides, strict=True)
    ]
    whole = make(shape, x.element) if make else operand(w, shape, x.element)
    window = f"{offsets} [{w.mixed(x.shape)}] {strides}"
    return w.tensor(f"tensor.insert_slice {x} into {whole}{window} : {x.type} into {{}}", shape, x.element)


def _somewhere(w, x):
    return listed(w.index(w.randrange(n)) for n in x.shape)


def insert(w, x):
    if 0 in x.shape:
        return None
    value = scalars.outside(w, x.element)[0]
    return w.tensor(f"tensor.insert {value} into {x}[{_somewhere(w, x)}] : {{}}", x.shape, x.element)


def extract(w, x):
    """Leaves a scalar for later steps, and gives a small tensor of it."""
    if 0 in x.shape:
        return None
    value = w.define(f"tensor.extract {x}[{_somewhere(w, x)}] : {x.type}"), x.element
    w.scalars.append(scalars.expression(w, [value], x.element))
    if w.chance(0.7):
        return x
    elements = [scalars.outside(w, x.element)[0] for _ in range(w.randint(1, 4))]
    return w.tensor(f"tensor.from_elements {listed(elements)} : {{}}", [len(elements)], x.element)


def _by_position(w, head, shape, element, closing, varies, is_zero=False):
    name, position = w.fresh(), [(w.fresh("i"), "index") for _ in shape]
    fixed = None if varies else scalars.outside(w, element)
    fixed = scalars.constant(w, element, "0.0" if is_float(element) else 0) if is_zero else fixed
    with w.region(f"{name} = {head} {{", f"}} : {closing}{tensor_type(shape, element)}"):
        w.line(f"^bb0({listed(f'{i}: index' for i, _ in position)}):")
        w.line(f"tensor.yield {(fixed or scalars.expression(w, position, element))[0]} : {element}")
    return Tensor(name, tuple(shape), element)


def pad(w, x):
    if not x.rank:
        return None
    return padded(w, x, *([w.choice([0, 0, 1, 2, 5]) for _ in x.shape] for _ in range(2)))


def padded(w, x, low, high, with_zeros=False):
    shape = [type(n)(a + n + b) for a, n, b in zip(low, x.shape, high, strict=True)]
    head = f"tensor.pad {x} low{low} high{high}"
    return _by_position(w, head, shape, x.element, f"{x.type} to ", w.chance(0.15), with_zeros)


def generate(w, x):
    w.tensors.append(x)
    if w.chance(0.4) or not x.rank:
        sizes = f"[{w.open_sizes(x.shape)}]" * _is_open(*x.shape)
        return w.tensor(f"tensor.splat {scalars.outside(w, x.element)[0]}{sizes} : {{}}", x.shape, x.element)
    return _by_position(w, f"tensor.generate {w.open_sizes(x.shape)}", x.shape, x.element, "", varies=True)


def concat(w, x):
    if not x.rank:
        return None
    axis = w.randrange(x.rank)
    parts = [
        x,
        *(
            operand(w, [*x.shape[:axis], w.some_size(9), *x.shape[axis + 1 :]], x.element)
            for _ in range(w.randint(1, 2))
        ),
    ]
    w.shuffle(parts)
    sizes = [y.shape[axis] for y in parts]
    shape = [*x.shape[:axis], RunTime(sum(sizes)) if _is_open(*sizes) else sum(sizes), *x.shape[axis + 1 :]]
    return w.tensor(
        f"tensor.concat dim({axis}) {listed(parts)} : ({listed(y.type for y in parts)}) -> {{}}", shape, x.element
    )


def _pair(axis, rank):
    return [[i, i + 1] if i == axis else [i] for i in range(rank) if i != axis + 1]


def collapse(w, x):
    if x.rank < 2:
        return None
    axis = w.randrange(x.rank - 1)
    pair = x.shape[axis : axis + 2]
    shape = [*x.shape[:axis], (RunTime if _is_open(*pair) else int)(math.prod(pair)), *x.shape[axis + 2 :]]
    return w.tensor(f"tensor.collapse_shape {x} {_pair(axis, x.rank)} : {x.type} into {{}}", shape, x.element)


def expand(w, x):
    if not x.rank:
        return None
    axis = w.randrange(x.rank)
    inner = w.choice([n for n in range(1, 17) if x.shape[axis] % n == 0])
    shape = [*x.shape[:axis], type(x.shape[axis])(x.shape[axis] // inner), inner, *x.shape[axis + 1 :]]
    text = f"tensor.expand_shape {x} {_pair(axis, x.rank + 1)} output_shape [{w.mixed(shape)}] : {x.type} into {{}}"
    return w.tensor(text, shape, x.element)


def reshape(w, x):
    if not x.rank or _is_open(*x.shape):
        return None
    shape = w.sample(x.shape, x.rank)
    sizes = w.tensor(f"arith.constant dense<{shape}> : {{}}", [x.rank], w.choice(["index", "i64"]))
    return w.tensor(f"tensor.reshape {x}({sizes}) : ({x.type}, {sizes.type}) -> {{}}", shape, x.element)


def cast(w, x):
    twins = {"f32": "i32", "i32": "f32", "f16": "i16", "i16": "bf16", "i64": "f64"}
    if x.element in twins and w.chance(0.5):
        return w.tensor(f"tensor.bitcast {x} : {x.type} to {{}}", x.shape, twins[x.element])
    shape = [(RunTime if w.has_run_time_sizes and w.chance(0.5) else int)(n) for n in x.shape]
    return w.tensor(f"tensor.cast {x} : {x.type} to {{}}", shape, x.element)


def pack(w, x):
    if not x.rank or _is_open(*x.shape) or x.element not in FLOATS | INTEGERS:
        return None
    axes, order = w.sample(range(x.rank), w.randint(1, min(x.rank, 2))), w.sample(range(x.rank), x.rank)
    tiles = {axis: w.choice([2, 3, 4, 8]) for axis in axes}
    blank = w.empty([*(-(-x.shape[i] // tiles.get(i, 1)) for i in order), *tiles.values()], x.element)
    layout = f"outer_dims_perm = {order} inner_dims_pos = {axes} inner_tiles = {list(tiles.values())}"
    padding = f"padding_value({scalars.outside(w, x.element)[0]} : {x.element})"
    packed = w.tensor(f"linalg.pack {x} {padding} {layout} into {blank} : {x.type} -> {{}}", blank.shape, x.element)
    if w.chance(0.5):
        return packed
    blank = w.empty(x.shape, x.element)
    return w.tensor(f"linalg.unpack {packed} {layout} into {blank} : {packed.type} -> {{}}", x.shape, x.element)
