"""Steps that are contractions, convolutions and poolings."""

from programs import scalars
from programs.structured import accumulator_for, computable, generic, loops, maps, operand, start
from programs.writer import INTEGERS, RunTime, is_float, typed

# The subscripts of A, B and the result.
_NAMED = {
    "matmul": "mk,kn,mn",
    "matvec": "mk,k,m",
    "vecmat": "k,kn,n",
    "dot": "k,k,",
    "batch_matmul": "bmk,bkn,bmn",
    "batch_matvec": "bmk,bk,bm",
    "batch_reduce_matmul": "bmk,bkn,mn",
    "mmt4d": "MKmk,NKnk,MNmn",
}
# Capitals in the input slide: H by h to give y, and W by w to give x.
_WINDOWS = {
    "conv_1d_nwc_wcf": "nWc,wcf,nxf",
    "conv_1d_ncw_fcw": "ncW,fcw,nfx",
    "depthwise_conv_1d_nwc_wc": "nWc,wc,nxc",
    "pooling_nwc_sum": "nWc,w,nxc",
    "pooling_nwc_max": "nWc,w,nxc",
    "pooling_nwc_min_unsigned": "nWc,w,nxc",
    "conv_2d_nhwc_hwcf": "nHWc,hwcf,nyxf",
    "conv_2d_nhwc_fhwc": "nHWc,fhwc,nyxf",
    "conv_2d_nchw_fchw": "ncHW,fchw,nfyx",
    "depthwise_conv_2d_nhwc_hwc": "nHWc,hwc,nyxc",
    "pooling_nhwc_max_unsigned": "nHWc,hw,nyxc",
    "pooling_nhwc_min": "nHWc,hw,nyxc",
    "pooling_nchw_sum": "ncHW,hw,ncyx",
}


def _operands(w, x, subscripts, sizes):
    sizes = {letter: w.some_size(33 if x.rank < 3 else 9) for letter in subscripts[1]} | sizes
    b = operand(w, [sizes[i] for i in subscripts[1]], x.element)
    return b, start(w, [sizes[i] for i in subscripts[2]], accumulator_for(w, x.element))


def _named(w, head, x, b, c):
    return w.tensor(f"linalg.{head} ins({typed(x, b)}) outs({typed(c)}) -> {{}}", c.shape, c.element)


def named_product(w, x):
    fitting = [name for name, letters in _NAMED.items() if letters.index(",") == x.rank]
    if not fitting or x.element == "i1":
        return None
    name = w.choice(fitting + ["matmul"] * 3 * (x.rank == 2))
    subscripts = _NAMED[name].split(",")
    b, c = _operands(w, x, subscripts, dict(zip(subscripts[0], x.shape, strict=True)))
    if name == "matmul" and x.element == "i8" and w.chance(0.3):
        zeros = ", ".join(scalars.outside(w, "i32")[0] for _ in range(2))
        text = f"linalg.quantized_matmul ins({x}, {b}, {zeros} : {x.type}, {b.type}, i32, i32) outs({typed(c)}) -> {{}}"
        return w.tensor(text, c.shape, c.element)
    is_unsigned = name == "matmul" and not is_float(x.element) and w.chance(0.4)
    return _named(w, name + " {cast = #linalg.type_fn<cast_unsigned>}" * is_unsigned, x, b, c)


def product(w, x):
    """Any assignment of the axes to batch, M, N and K, and bodies that are nearly a multiply-add."""
    if not x.rank or x.element == "i1":
        return None
    kinds = [w.pick({"m": 4, "k": 1, "b": 1}) for _ in x.shape]
    kinds[w.randrange(x.rank)] = "k"
    own = range(x.rank, x.rank + w.choice([0, 1, 1, 1, 1, 2]))
    second = [*(i for i, kind in enumerate(kinds) if kind != "m"), *own]
    result = [*(i for i, kind in enumerate(kinds) if kind != "k"), *own]
    subscripts = [
        list(range(x.rank)),
        w.sample(second, len(second)),
        w.sample(result, len(result)) if w.chance(0.3) else result,
    ]
    b, c = _operands(w, x, subscripts, dict(enumerate(x.shape)))
    count, suffix = x.rank + len(own), "f" if is_float(c.element) else "i"
    if w.chance(0.25):
        return _named(w, f"contract indexing_maps = {maps(count, map(loops, subscripts))}", x, b, c)

    def body(*elements):
        first, second = (scalars.convert(w, e, c.element) for e in elements[:2])
        if w.chance(0.2):
            first = scalars.expression(w, [first], c.element)
        if suffix == "f" and w.chance(0.05):
            return [scalars.emit(w, "math.fma", [first, second, elements[2]])]
        term = scalars.emit(w, f"arith.{w.pick({'mul': 12, 'add': 1})}{suffix}", w.sample([first, second], 2))
        if w.chance(0.08):
            term = scalars.emit(w, w.choice(["arith.negf", "math.absf"]) if suffix == "f" else "math.absi", [term])
        return [scalars.emit(w, f"arith.add{suffix}", w.sample([term, elements[2]], 2))]

    return generic(w, [x, b], [c], list(map(loops, subscripts)), count, body)[0]


def windowed(w, x):
    fitting = [name for name, letters in _WINDOWS.items() if letters.index(",") == x.rank]
    fitting = [name for name in fitting if not ("unsigned" in name and x.element not in INTEGERS)]
    if not fitting or 0 in x.shape:
        return None
    name, x = w.choice(fitting), computable(w, x)
    subscripts = _WINDOWS[name].split(",")
    sizes, strides, dilations = dict(zip(subscripts[0], x.shape, strict=True)), [], []
    for whole, tap, position in ("Hhy", "Wwx")[4 - x.rank :]:
        strides.append(w.choice([1, 1, 2, 3]))
        dilations.append(w.choice([1, 1, 2]))
        sizes[tap] = w.randint(1, min(3, (sizes[whole] - 1) // dilations[-1] + 1))
        count = (sizes[whole] - (sizes[tap] - 1) * dilations[-1] - 1) // strides[-1] + 1
        sizes[position] = RunTime(count) if isinstance(sizes[whole], RunTime) else count
    b, c = _operands(w, x, subscripts, sizes)
    vector = f"tensor<{len(strides)}xi64>"
    return _named(
        w, f"{name} {{strides = dense<{strides}> : {vector}, dilations = dense<{dilations}> : {vector}}}", x, b, c
    )
