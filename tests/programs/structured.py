"""Steps that are linalg ops. Each takes the writer and a tensor, and gives a tensor, or None if it does not fit."""

import math

from programs import scalars
from programs.writer import FLOATS, FP8, INTEGERS, RunTime, Tensor, bits, is_float, listed, tensor_type, typed

_FLOAT_COMBINERS = {"addf": 6, "mulf": 1, "maximumf": 2, "minimumf": 1, "maxnumf": 1, "minnumf": 1}
_INTEGER_COMBINERS = {"addi": 4} | {f"{x}i": 1 for x in ("mul", "and", "or", "xor", "maxs", "mins", "maxu", "minu")}


def operand(w, shape, element):
    """An earlier tensor of that type, a constant, or a new argument."""
    wanted = tensor_type(shape, element)
    earlier = [x for x in w.tensors if x.type == wanted and x.shape == tuple(shape)]
    if earlier and w.chance(0.5):
        return w.choice(earlier)
    if "?" not in wanted and (element == "i1" or w.chance(0.08 * w.oddness)):
        return w.tensor(f"arith.constant dense<{_dense(w, shape, element)}> : {{}}", shape, element)
    if element == "i1" or w.chance(0.04) or len(w.arguments) > 8:
        return filled(w, shape, element)
    return w.argument(shape, element)


def _dense(w, shape, element):
    def nested(sizes):
        return f"[{listed(nested(sizes[1:]) for _ in range(sizes[0]))}]" if sizes else scalars.literal(w, element)

    return nested(shape if 0 < math.prod(shape) <= 64 else ())


def filled(w, shape, element, value=None):
    scalar = scalars.outside(w, element) if value is None else scalars.constant(w, element, value)
    blank = w.empty(shape, element)
    return w.tensor(f"linalg.fill ins({scalar[0]} : {element}) outs({typed(blank)}) -> {{}}", shape, element)


def start(w, shape, element):
    """What a reduction begins with."""
    return filled(w, shape, element, "0.0" if is_float(element) else 0) if w.chance(0.7) else operand(w, shape, element)


def loops(numbers):
    return [f"d{i}" for i in numbers]


def maps(count, subscripts):
    return f"[{listed(f'affine_map<({listed(loops(range(count)))}) -> ({listed(x)})>' for x in subscripts)}]"


def generic(w, inputs, outputs, subscripts, count, body):
    """`body` takes the elements of all operands, and gives those of the results."""
    written = {x for y in subscripts[len(inputs) :] for z in y for x in z.split()}
    kinds = listed('"parallel"' if loop in written else '"reduction"' for loop in loops(range(count)))
    name, elements = w.fresh(), [(w.fresh("e"), x.element) for x in (*inputs, *outputs)]
    head = f"linalg.generic {{indexing_maps = {maps(count, subscripts)}, iterator_types = [{kinds}]}}"
    operands = f"ins({typed(*inputs)}) " * bool(inputs) + f"outs({typed(*outputs)})"
    with w.region(f"{name}:{len(outputs)} = {head} {operands} {{", f"}} -> ({listed(x.type for x in outputs)})"):
        w.line(f"^bb0({listed(f'{x}: {t}' for x, t in elements)}):")
        results = body(*elements)
        w.line(f"linalg.yield {listed(x for x, _ in results)} : {listed(t for _, t in results)}")
    return [Tensor(f"{name}#{i}", x.shape, x.element) for i, x in enumerate(outputs)]


def _position(w, count):
    """A loop's counter, or a small constant's remainder or quotient of `c1 * counter + c2`, which compilers analyse."""
    at = w.define(f"linalg.index {w.randrange(count)} : index"), "index"
    if w.chance(0.5):
        return at
    at = scalars.convert(w, at, w.choice(["index", "i32", "i8"]))
    for op, numbers in (("muli", (-16, -3, -1, 3, 6, 100)), ("addi", (-1, -6, 0, 15, 120))):
        at = scalars.emit(w, f"arith.{op}", [at, scalars.constant(w, at[1], w.choice(numbers))])
    op = w.choice(["remui", "remui", "remsi", "divui", "divsi", "floordivsi"])
    return scalars.emit(w, f"arith.{op}", [at, scalars.constant(w, at[1], w.choice([3, 3, 4, 5, 6]))])


def _some_axes(w, rank):
    axes = [axis for axis in range(rank) if w.chance(0.7)]
    return w.sample(axes, len(axes)) if w.chance(0.2) else axes


def elementwise(w, x, into=None):
    axes = list(range(x.rank))
    inputs, subscripts = [x], [loops(axes)]
    for _ in range(w.choice([0, 0, 1, 1, 2])):
        own = axes if w.chance(0.5) else _some_axes(w, x.rank)
        inputs.append(operand(w, [x.shape[i] for i in own], x.element if w.chance(0.7) else w.some_element()))
        subscripts.append(loops(own))
    order = w.sample(axes, x.rank) if w.chance(0.15) and not into else axes
    shape, reads_old = [x.shape[i] for i in order], w.chance(0.1)
    kinds = [
        x.element if w.chance(0.7) else "i1" if w.chance(0.1) else w.some_element() for _ in range(1 + w.chance(0.08))
    ]
    outputs = (
        [into] if into else [operand(w, shape, t) if reads_old or w.chance(0.1) else w.empty(shape, t) for t in kinds]
    )

    def body(*elements):
        values = [*elements[: None if reads_old else len(inputs)]]
        values += [_position(w, x.rank)] if x.rank and w.chance(0.2) else []
        return [scalars.expression(w, values, y.element) for y in outputs]

    *others, result = generic(w, inputs, outputs, [*subscripts, *[loops(order)] * len(outputs)], x.rank, body)
    w.tensors += others
    return result


def converted(w, x, element, into=None):
    if x.element == element and not into:
        return x
    blank, axes = into or w.empty(x.shape, element), loops(range(x.rank))
    return generic(w, [x], [blank], [axes, axes], x.rank, lambda e, _: [scalars.convert(w, e, element)])[0]


def computable(w, x):
    return x if x.element in FLOATS | INTEGERS else converted(w, x, "f32")


def named_elementwise(w, x):
    x = computable(w, x)
    form, blank = w.randrange(4), w.empty(x.shape, x.element)
    ops = scalars.FLOAT_OPS if is_float(x.element) else scalars.INTEGER_OPS
    op = w.choice([op for op in ops if is_float(x.element) or not any(y in op for y in ("div", "rem", "sh", "pow"))])
    if form == 0:
        blank, cast = w.empty(x.shape, w.pick(FLOATS)), "{cast = #linalg.type_fn<cast_unsigned>} " * w.chance(0.5)
        if bits(blank.element) != 16 or not is_float(x.element):
            return w.tensor(f"linalg.copy {cast}ins({typed(x)}) outs({typed(blank)}) -> {{}}", x.shape, blank.element)
        return None
    inputs = [x, *(operand(w, x.shape, x.element) for _ in range(ops[op] - 1))]
    if form == 1:
        return w.tensor(f"{op} {listed(inputs)} : {{}}", x.shape, x.element)
    if form == 2:
        return w.tensor(f"linalg.map {{ {op} }} ins({typed(*inputs)}) outs({typed(blank)})", x.shape, x.element)
    kinds = ["add", "sub", "mul", "max_signed", "min_signed"] + ["max_unsigned"] * (not is_float(x.element))
    kind = w.choice(kinds if len(inputs) == 2 else ["exp", "abs", "square", "reciprocal", "tanh", "negf", "round"])
    if len(inputs) == 2 or (len(inputs) == 1 and is_float(x.element)):
        head = f"linalg.elementwise <{kind}>"
        return w.tensor(f"{head} ins({typed(*inputs)}) outs({typed(blank)}) -> {{}}", x.shape, x.element)
    return None


def transpose(w, x):
    order = w.sample(range(x.rank), x.rank)
    blank = w.empty([x.shape[i] for i in order], x.element)
    text = f"linalg.transpose ins({typed(x)}) outs({typed(blank)}) permutation = {order}"
    return w.tensor(text, blank.shape, x.element) if x.rank else None


def broadcast(w, x):
    axis = w.randint(0, x.rank)
    blank = w.empty([*x.shape[:axis], w.some_size(9), *x.shape[axis:]], x.element)
    return w.tensor(
        f"linalg.broadcast ins({typed(x)}) outs({typed(blank)}) dimensions = [{axis}]", blank.shape, x.element
    )


def reduction(w, x):
    if not x.rank:
        return None
    x = computable(w, x)
    over = [x.rank - 1] if w.chance(0.4) else sorted(w.sample(range(x.rank), w.randint(1, x.rank)))
    kept = [axis for axis in range(x.rank) if axis not in over]
    shape, element = [x.shape[i] for i in kept], x.element if w.chance(0.6) else "f32" if is_float(x.element) else "i32"
    combiner = f"arith.{w.pick(_FLOAT_COMBINERS if is_float(element) else _INTEGER_COMBINERS)}"
    first, subscripts = start(w, shape, element), [loops(range(x.rank)), loops(kept)]
    if element == x.element and w.chance(0.4):
        text = f"linalg.reduce {{ {combiner} }} ins({typed(x)}) outs({typed(first)}) dimensions = {over}"
        return w.tensor(text, shape, element)

    def plain(e, total):
        term = scalars.expression(w, [e], element) if w.chance(0.3) else scalars.convert(w, e, element)
        return [scalars.emit(w, combiner, w.sample([term, total], 2))]

    def ordered(e, total):
        doubled = scalars.emit(
            w, f"arith.sub{'f' if is_float(element) else 'i'}", [scalars.convert(w, e, element), total]
        )
        return [doubled]

    def argmax(e, best, where):
        e, at = scalars.convert(w, e, element), (w.define(f"linalg.index {over[0]} : index"), "index")
        wins = scalars.emit(w, "arith.cmpf ogt," if is_float(element) else "arith.cmpi sgt,", [e, best], "i1")
        pairs = (e, best), (scalars.convert(w, at, "i32"), where)
        return [scalars.emit(w, "arith.select", [wins, *pair]) for pair in pairs]

    if len(over) == 1 and w.chance(0.2 * w.oddness):
        w.tensors += generic(w, [x], [first, filled(w, shape, "i32", -1)], [*subscripts, loops(kept)], x.rank, argmax)
        return w.choice(w.tensors[-2:])
    (total,) = generic(
        w, [x], [first], subscripts, x.rank, ordered if len(over) == 1 and w.chance(0.1 * w.oddness) else plain
    )
    if w.chance(0.6):
        return total
    inputs, blank = [x, total], w.empty(x.shape, x.element)  # as a norm does
    return generic(
        w, inputs, [blank], [*subscripts, subscripts[0]], x.rank, lambda *e: [scalars.expression(w, e[:2], x.element)]
    )[0]


def softmax(w, x):
    if not x.rank or x.element not in FLOATS:
        return None
    blank = w.empty(x.shape, x.element)
    text = f"linalg.softmax dimension({w.randrange(x.rank)}) ins({typed(x)}) outs({typed(blank)}) -> {{}}"
    return w.tensor(text, x.shape, x.element)


def gather(w, x):
    if not x.rank or 0 in x.shape:
        return None
    axis, table = w.randrange(x.rank), operand(w, [w.some_size(17)], "i32")
    blank = w.empty([*x.shape[:axis], *table.shape, *x.shape[axis + 1 :]], x.element)
    size = w.extent(x.shape[axis]) if isinstance(x.shape[axis], RunTime) else w.index(x.shape[axis])

    def body(entry, _):
        at = [w.define(f"linalg.index {i} : index") for i in range(x.rank)]
        scaled = w.define(f"arith.muli {at[axis]}, {w.index(w.randint(1, 5))} : index")
        wanted = scalars.convert(w, entry, "index")[0] if w.chance(0.5) else scaled
        at[axis] = w.define(f"arith.remui {wanted}, {size} : index")
        return [(w.define(f"tensor.extract {x}[{listed(at)}] : {x.type}"), x.element)]

    return generic(w, [table], [blank], [loops([axis]), loops(range(x.rank))], x.rank, body)[0]


def spread(w, x):
    """A generic that writes only some elements of its result: every other one, or a diagonal."""
    if not x.rank or any(isinstance(n, RunTime) for n in x.shape):
        return None
    axes, is_diagonal = loops(range(x.rank)), w.chance(0.5)
    old = operand(w, [x.shape[0], *x.shape] if is_diagonal else [2 * x.shape[0], *x.shape[1:]], x.element)
    written = ["d0", *axes] if is_diagonal else ["d0 * 2", *axes[1:]]
    return generic(w, [x], [old], [axes, written], x.rank, lambda e, _: [e])[0]


def accumulator_for(w, element):
    if element not in FP8 and w.chance(0.15):
        return element
    return "f64" if element == "f64" else "f32" if is_float(element) else "i64" if element == "i64" else "i32"
