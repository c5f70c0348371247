"""Programs in the forms that the `tiled` pipeline's families take, at sizes of several tiles."""

from programs import movement, products, scalars, structured
from programs.structured import converted, filled, generic, loops, operand, start
from programs.writer import FP8, RunTime, is_float

_LENGTHS = {1: 2, 2: 1, 3: 2, 7: 1, 8: 2, 16: 2, 17: 1, 24: 1, 32: 2, 33: 1, 40: 1, 64: 2, 65: 1, 96: 1, 130: 1, 200: 1}
_LONG_ROWS = (256, 300, 1000, 1024, 2049, 4096, 5000, 9001, 20000)
_FACTORS = {"f16": 8, "bf16": 4, "i8": 3, "f32": 2, "f64": 0.5} | dict.fromkeys(FP8, 0.5)
_BEFORE = {
    structured.elementwise: 3,
    structured.transpose: 2,
    structured.gather: 1,
    movement.extract_slice: 3,
    movement.pad: 3,
    movement.concat: 1,
}
_AFTER = {
    structured.elementwise: 10,
    structured.named_elementwise: 2,
    structured.transpose: 2,
    structured.reduction: 3,
    movement.collapse: 1,
    movement.expand: 1,
    movement.insert_slice: 2,
}
_ON_ROWS = _AFTER | _BEFORE | {structured.reduction: 16, structured.softmax: 3, structured.broadcast: 1}


def _length(w, most=200):
    return w.perhaps_open(w.pick({n: weight for n, weight in _LENGTHS.items() if n <= most}))


def _some(w, steps, most):
    return [steps] * w.randint(0, most)


def gemm(w):
    """Each form gives a first tensor, and the steps to draw from after it."""
    batch = [w.some_size(3)] * w.chance(0.25)
    x = w.argument([*batch, _length(w), _length(w)], w.pick(_FACTORS))
    w.sizes = _LENGTHS
    return x, [*_some(w, _BEFORE, 1), {products.named_product: 1, products.product: 1}, *_some(w, _AFTER, 2)]


def rows(w):
    shape = [w.some_size(9) for _ in range(w.choice([0, 1, 1, 2]))]
    shape.insert(w.randint(0, len(shape)), _length(w))
    if w.chance(0.5):
        shape = [w.some_size(5) for _ in shape]
        shape[w.choice([-1, -1, 0])] = w.perhaps_open(w.choice(_LONG_ROWS))
    return w.argument(shape, w.some_element()), [_ON_ROWS] * w.randint(1, 4)


def _multiply_add(w, x, y, total):
    suffix, factors = "f" if is_float(total[1]) else "i", [scalars.convert(w, z, total[1], "s") for z in (x, y)]
    return [scalars.emit(w, f"arith.add{suffix}", [total, scalars.emit(w, f"arith.mul{suffix}", factors)])]


def _summed(w, factors, result, subscripts, count):
    return generic(w, factors, [result], subscripts, count, lambda *e: _multiply_add(w, *e))[0]


def convolution(w):
    """With groups, in any layout. Summed over the positions, it is the gradient of its filter."""
    element, is_depthwise = w.pick({"f16": 6, "bf16": 2, "i8": 2, "f32": 2}), w.chance(0.4)
    channels = [1, w.choice([1, 1, 2])] if is_depthwise else [w.choice([1, 2, 3, 4, 8, 12, 16, 20]) for _ in "ck"]
    groups = w.choice([2, 3, 4, 8, 16, 24] if is_depthwise else [1, 1, 1, 2, 3])
    sizes = dict(zip("ngck", [w.some_size(3), groups, *channels], strict=True))
    windows, low, high = {}, {}, {}
    for whole, tap, position in ("Hrp", "Wsq")[w.choice([0, 0, 0, 1]) :]:
        stride, dilation, sizes[tap] = w.choice([1, 1, 1, 2, 3]), w.choice([1, 1, 1, 2]), w.choice([1, 2, 3, 3, 3, 5])
        reach = (sizes[tap] - 1) * dilation + 1
        low[whole], high[whole] = (w.choice([0, reach // 2, w.randrange(reach)]) for _ in range(2))
        sizes[whole] = w.perhaps_open(max(reach - low[whole] - high[whole], 1) + w.randrange(14))
        sizes[position] = type(sizes[whole])((sizes[whole] + low[whole] + high[whole] - reach) // stride + 1)
        windows[whole] = tap, position, stride, dilation
    taps, positions = ([x[i] for x in windows.values()] for i in (0, 1))
    order = w.choice(["n{}gc", "n{}gc", "ngc{}", "gn{}c"])
    image, result = order.format("".join(windows)), order.replace("c", "k").format("".join(positions))
    weights = w.choice(["gk{}c", "gkc{}", "{}cgk"]).format("".join(taps))
    if w.chance(0.25):
        weights, result = result, weights
    names = dict(zip(every := [*"ngck", *taps, *positions], loops(range(len(every))), strict=True))
    for whole, (tap, position, stride, dilation) in windows.items():
        names[whole] = f"{names[position]} * {stride} + {names[tap]} * {dilation}"
    x = w.argument([sizes[axis] for axis in image], element)
    x = movement.padded(w, x, *([side.get(axis, 0) for axis in image] for side in (low, high)), w.chance(0.9))
    y = w.argument([sizes[axis] for axis in weights], element)
    first = start(w, [sizes[axis] for axis in result], "f32" if is_float(element) else "i32")
    subscripts = [[names[axis] for axis in axes] for axes in (image, weights, result)]
    return _summed(w, [x, y], first, subscripts, len(every)), _some(w, _AFTER, 1)


def _scaled(w, shape, element):
    """Bytes times a scale for each block of them, which may be moved out of a sum."""
    blocks = [w.choice([1, 1, 16, 32, 128, 256]) for _ in shape]
    blocks = [1 if isinstance(n, RunTime) else block for n, block in zip(shape, blocks, strict=True)]
    counts = [type(n)(-(-n // block)) for n, block in zip(shape, blocks, strict=True)]
    inputs = [w.argument(shape, element), w.argument(counts, w.choice(["f32", "f32", "f16"]))]
    whole, each = loops(range(2)), [f"d{axis} floordiv {block}" for axis, block in enumerate(blocks)]

    def body(*elements):
        factors = [scalars.convert(w, x, "f32", "s") for x in elements[:2]]
        return [scalars.emit(w, "arith.mulf", factors, attributes="fastmath<reassoc> ")]

    return generic(w, inputs, [w.empty(shape, "f32")], [whole, each, whole], 2, body)[0]


def quantized(w):
    w.is_reordered = True
    m, n, k = _length(w, 130), _length(w, 130), w.choice([16, 32, 48, 100, 128, 256, 300, 384])
    element = w.choice(["i8", "i8", *FP8])
    if w.chance(0.6):
        a = _scaled(w, [m, k], element if w.chance(0.8) else w.choice(["i8", *FP8]))
    else:
        a = converted(w, w.argument([m, k], w.choice(["f16", "bf16"])), "f32")
    subscripts = [loops(axes) for axes in ((0, 2), (1, 2), (0, 1))]
    return _summed(w, [a, _scaled(w, [n, k], element)], start(w, [m, n], "f32"), subscripts, 3), _some(w, _AFTER, 1)


def _is_visible(w):
    """A test of a query's position and a key's: causal, a window, or a key's alone."""
    query, key = (w.define(f"linalg.index {axis} : index") for axis in (1, 2))
    tests = []
    for predicate in w.sample(["sle", "sge", "slt", "sgt"], w.choice([1, 1, 2])):
        edge = w.index(w.choice([0, 0, 1, 5, 31, 64, 100]) * (1 if w.chance(0.8) == ("l" in predicate) else -1))
        edge = w.define(f"arith.addi {query}, {edge} : index") if w.chance(0.85) else edge
        tests.append((w.define(f"arith.cmpi {predicate}, {key}, {edge} : index"), "i1"))
    return scalars.emit(w, "arith.andi", tests) if len(tests) == 2 else tests[0]


def attention(w):
    """Two products, with a softmax between them or any other weights."""
    w.is_reordered = True
    element, heads, queries, keys = w.choice(["f16", "f16", "bf16"]), w.some_size(3), _length(w, 130), _length(w)
    depth, width = (w.choice([8, 16, 20, 32, 40, 64, 72, 128]) for _ in range(2))
    shared, has_softmax = [heads] * w.chance(0.7), w.chance(0.75)
    q = w.argument([heads, queries, depth], element)
    k, v = (w.argument([*shared, keys, size], element) for size in (depth, width))
    head, square, whole, row = [0] * len(shared), [heads, queries, keys], loops(range(3)), loops(range(2))

    def product(factors, second, shape):
        return _summed(w, factors, filled(w, shape, "f32", "0.0"), [loops((0, 1, 3)), loops(second), whole], 4)

    def mapped(inputs, subscripts, to, body):
        return generic(w, inputs, [w.empty(inputs[0].shape, to)], [*subscripts, whole], 3, lambda *e: [body(*e[:-1])])[
            0
        ]

    def along_keys(combiner, first, x):
        total = filled(w, square[:2], "f32", first)
        return generic(w, [x], [total], [whole, row], 3, lambda *e: [scalars.emit(w, f"arith.{combiner}", e)])[0]

    def score(x, *bias):
        x = scalars.emit(w, "arith.mulf", [x, scalars.constant(w, "f32", w.choice(["0.125", "0.125", "-0.25", "1.0"]))])
        x = scalars.emit(w, "math.tanh", [x]) if w.chance(0.15) else x
        x = scalars.emit(w, "arith.addf", [x, scalars.convert(w, bias[0], "f32")]) if bias else x
        hidden = scalars.constant(w, "f32", "0xFF800000" if has_softmax else "0.0")
        return scalars.emit(w, "arith.select", [_is_visible(w), x, hidden]) if w.chance(0.7) else x

    def weight(x, top):
        return scalars.emit(w, "math.exp", [scalars.emit(w, "arith.subf", [x, top])])

    def share(x, total):
        divisor = scalars.emit(w, "arith.maximumf", [total, scalars.constant(w, "f32", "1.0")])
        return scalars.emit(w, "arith.divf", [x, divisor])

    axes = [axis for axis in range(3) if w.chance(0.7)]
    bias = [operand(w, [square[axis] for axis in axes], w.choice(["f32", element]))] * w.chance(0.3)
    weights = mapped([product([q, k], [*head, 2, 3], square), *bias], [whole, *[loops(axes)] * len(bias)], "f32", score)
    if has_softmax:
        largest = along_keys("maximumf", w.choice(["-3.0e38", "-3.0e38", "0.0"]), weights)
        weights = mapped([weights, largest], [whole, row], "f32", weight)
    result = product([converted(w, weights, element), v], [*head, 3, 2], [heads, queries, width])
    if has_softmax:
        result = mapped([result, along_keys("addf", "0.0", weights)], [whole, row], "f32", share)
    return result, _some(w, {structured.elementwise: 1}, 1)


FORMS = {gemm: 5, rows: 5, convolution: 5, quantized: 2, attention: 3}
