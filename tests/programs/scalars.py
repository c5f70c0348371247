"""Random scalar expressions, from every op of arith and math. A value is a pair of its name and its type."""

from programs.writer import FLOATS, FP8, INTEGERS, bits, is_float, listed

FLOAT_OPS = {
    **dict.fromkeys(["arith.negf", "math.absf", "math.ceil", "math.floor", "math.round", "math.roundeven"], 1),
    **dict.fromkeys(["math.trunc", "math.sqrt", "math.rsqrt", "math.cbrt", "math.exp", "math.exp2", "math.expm1"], 1),
    **dict.fromkeys(["math.log", "math.log2", "math.log10", "math.log1p", "math.erf", "math.erfc"], 1),
    **{f"math.{a}{name}{h}": 1 for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")},
    **{f"arith.{name}f": 2 for name in ("add", "sub", "mul", "div", "rem", "maximum", "minimum", "maxnum", "minnum")},
    **dict.fromkeys(["math.powf", "math.atan2", "math.copysign"], 2),
    "math.fma": 3,
}
INTEGER_OPS = {
    **dict.fromkeys(["math.absi", "math.ctlz", "math.cttz", "math.ctpop"], 1),
    **{f"arith.{name}i": 2 for name in ("add", "sub", "mul", "and", "or", "xor", "shl", "floordivs")},
    **{f"arith.{name}{sign}i": 2 for name in ("div", "rem", "ceildiv", "shr", "max", "min") for sign in "su"},
    "math.ipowi": 2,
}
_CMPF = "oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno".split()  # noqa: SIM905
_CMPI = "eq ne slt sle sgt sge ult ule ugt uge".split()  # noqa: SIM905
_INFINITIES = {"f16": "0x7C00", "bf16": "0x7F80", "f32": "0x7F800000", "f64": "0x7FF0000000000000"}


def emit(w, op, operands, result=None, attributes=""):
    element = operands[-1][1]
    return w.define(f"{op} {listed(x for x, _ in operands)} {attributes}: {element}"), result or element


def literal(w, element):
    if element == "i1":
        return w.choice(["true", "false"])
    if not is_float(element):
        half = 2 ** (min(bits(element), 64) - 1)
        return w.choice([0, 1, 1, 2, 3, 7, -1, -2, 100, half - 1, -half])
    if element in _INFINITIES and w.chance(0.03):
        return _INFINITIES[element]
    return w.choice(["0.0", "-0.0", "1.0", "1.0", "-1.0", "0.5", "2.0", "3.0", "-1.5", "0.125", "10.0"])


def constant(w, element, value=None):
    value = literal(w, element) if value is None else value
    return w.define(f"arith.constant {value}" + f" : {element}" * (value not in ("true", "false"))), element


def outside(w, element):
    """A scalar that does not depend on a position."""
    if w.scalars and w.chance(0.7):
        return convert(w, w.choice(w.scalars), element)
    if element not in ("i1", "index") and w.chance(0.2):
        return w.scalar_argument(element), element
    return constant(w, element)


def convert(w, value, element, sign=None):
    """Given a sign, "s" or "u", it keeps the value as far as the type allows."""

    def cast(op, value, to):
        return w.define(f"arith.{op} {value[0]} : {value[1]} to {to}"), to

    source, may_bitcast, sign = value[1], not sign, sign or w.choice("ssu")
    if source == element:
        return value
    if "index" in (source, element):
        if is_float(source) or is_float(element):
            return convert(w, convert(w, value, "i32"), element)
        return cast("index_cast" if sign == "s" else "index_castui", value, element)
    if "f32" not in (source, element) and (source in FP8 or element in FP8):
        return convert(w, convert(w, value, "f32"), element)
    if bits(source) == bits(element) and may_bitcast and w.chance(0.1):
        return cast("bitcast", value, element)
    if element == "i1":
        return compare(w, value, constant(w, source))
    if is_float(source) and is_float(element):
        if bits(source) == bits(element):
            return (
                cast("convertf", value, element)
                if w.chance(0.3 * w.oddness)
                else convert(w, cast("extf", value, "f32"), element)
            )
        return cast("extf" if bits(element) > bits(source) else "truncf", value, element)
    if is_float(element):
        return cast(f"{sign}itofp", value, element)
    if not is_float(source):
        return cast(f"ext{sign}i" if bits(element) > bits(source) else "trunci", value, element)
    # Out of range, the conversion would be undefined.
    size, limit = (
        emit(w, "math.absf", [value]),
        min(2.0 ** (bits(element) - 1), 2.0**15 if source == "f16" else 2.0**63),
    )
    fits = emit(w, "arith.cmpf olt,", [size, constant(w, source, f"{limit:.1f}")], "i1")
    safe = emit(w, "arith.select", [fits, value if sign == "s" else size, constant(w, source, "1.0")])
    return cast(f"fpto{sign}i", safe, element)


def compare(w, x, y):
    if is_float(x[1]) and w.chance(0.15):
        return emit(w, f"math.is{w.choice(['nan', 'inf', 'finite', 'normal'])}", [x], "i1")
    predicate = f"cmpf {w.choice(_CMPF)}" if is_float(x[1]) else f"cmpi {w.choice(_CMPI)}"
    return emit(w, f"arith.{predicate},", [x, y], "i1")


def apply(w, op, operands):
    """One op of the tables, with its divisor or shift kept where it is defined."""
    element = operands[0][1]
    if op.startswith("arith.sh"):
        operands = [operands[0], emit(w, "arith.andi", [operands[1], constant(w, element, bits(element) - 1)])]
    elif not is_float(element) and ("div" in op or "rem" in op):
        next_up = emit(w, "arith.addi", [operands[1], constant(w, element, 1)])
        is_bad = emit(w, "arith.cmpi ult,", [next_up, constant(w, element, 2)], "i1")
        operands = [operands[0], emit(w, "arith.select", [is_bad, constant(w, element, 3), operands[1]])]
    elif op == "math.ipowi":
        operands = [emit(w, "arith.ori", [operands[0], constant(w, element, 1)]), operands[1]]
    return emit(w, op, operands, attributes="fastmath<contract> " * (is_float(element) and w.chance(0.15)))


def _step(w, x, other):
    element, roll = x[1], w.random()
    if roll < 0.1:
        return emit(w, "arith.select", [compare(w, x, other()), x, other()])
    if roll < 0.2:
        return convert(w, convert(w, x, w.some_element()), w.pick(FLOATS | INTEGERS))
    if roll < 0.2 + 0.02 * w.oddness:
        condition, name = compare(w, x, other())[0], w.fresh()
        with w.region(f"{name} = scf.if {condition} -> {element} {{", "} else {"):
            w.line(f"scf.yield {other()[0]} : {element}")
        w.line(f"  scf.yield {x[0]} : {element} }}")
        return name, element
    if roll < 0.2 + 0.06 * w.oddness:
        return _with_odd_syntax(w, x, other)
    ops = FLOAT_OPS if is_float(element) else INTEGER_OPS
    op = (
        f"arith.{w.choice(['add', 'sub', 'mul'])}{'f' if is_float(element) else 'i'}"
        if roll < 0.5
        else w.choice(list(ops))
    )
    operands = [x, *(other() for _ in range(ops[op] - 1))]
    w.shuffle(operands)
    return apply(w, op, operands)


def _with_odd_syntax(w, x, other):
    element, name = x[1], w.fresh()
    if not is_float(element):
        op = w.choice(["mulsi", "mului", "addui"])
        w.line(f"{name}:2 = arith.{op}_extended {x[0]}, {other()[0]} : {element}" + ", i1" * (op == "addui"))
        return convert(w, (f"{name}#1", "i1" if op == "addui" else element), element)
    if w.chance(0.3):
        w.line(f"{name}:2 = math.sincos {x[0]} : {element}")
        return f"{name}#{w.randrange(2)}", element
    if w.chance(0.4):
        low, high = constant(w, element, "-1.0")[0], constant(w, element, "3.0")[0]
        return w.define(f"math.clampf {x[0]} to [{low}, {high}] : {element}"), element
    n = emit(w, "arith.remsi", [convert(w, other(), "i32"), constant(w, "i32", 6)])
    return w.define(f"math.fpowi {x[0]}, {n[0]} : {element}, i32"), element


def expression(w, values, element):
    """A value of that type that depends on the first of `values`, and likely on the others."""
    values, unused = list(values), list(values[1:])
    x = values[0] if values[0][1] in FLOATS | INTEGERS else convert(w, values[0], w.choice(["f32", "f32", "i32"]))

    def other():
        if unused or w.chance(0.4):
            return convert(w, unused.pop() if unused else w.choice(values), x[1])
        return outside(w, x[1])

    for _ in range(w.choice([0, 1, 1, 2, 2, 3]) + len(unused)):
        values.append(x := _step(w, x, other))
    return convert(w, x, element)
