"""Steps that are loops and branches over tensors."""

from programs import products, scalars, structured
from programs.writer import RunTime, Tensor, listed


def _changed(w, x):
    """A tensor of the same type that depends on `x`."""
    w.tensors.append(x)
    y = products.named_product(w, x) if x.rank == 2 and w.chance(0.3) else None
    if y and (y.type, y.shape) == (x.type, x.shape):
        return y
    return structured.elementwise(w, x, into=x if w.chance(0.5) else w.empty(x.shape, x.element))


def _loop(w, count, carried):
    """The opening of an `scf.for`, its name, its counter, and its arguments. `carried` holds names and types."""
    name, counter, inner = w.fresh(), w.fresh("i"), [w.fresh("c") for _ in carried]
    stop = w.extent(count) if isinstance(count, RunTime) else w.index(count)
    pairs = listed(f"{new} = {old}" for new, (old, _) in zip(inner, carried, strict=True))
    head = f"scf.for {counter} = {w.index(0)} to {stop} step {w.index(1)}"
    return (
        f"{name}:{len(carried)} = {head} iter_args({pairs}) -> ({listed(t for _, t in carried)}) {{",
        name,
        counter,
        inner,
    )


def repeat(w, x):
    carried = [(x.name, x.type)]
    carried += [(x.name, x.type)] if w.chance(0.3) else [scalars.outside(w, "f32")] if w.chance(0.3) else []
    opening, name, counter, inner = _loop(w, w.choice([0, 1, 2, 3, 3]), carried)
    with w.region(opening):
        w.scalars.append((counter, "index"))
        second = inner[:1]  # a second tensor lags by one step
        if carried[-1][1] == "f32":
            w.scalars.append((inner[1], "f32"))
            second = [scalars.expression(w, w.scalars[-1:], "f32")[0]]
        elif len(carried) == 2:
            w.tensors.append(Tensor(inner[1], x.shape, x.element))
        values = [_changed(w, Tensor(inner[0], x.shape, x.element)), *second][: len(carried)]
        w.line(f"scf.yield {listed(values)} : {listed(t for _, t in carried)}")
    if carried[-1][1] == "f32":
        w.scalars.append((f"{name}#1", "f32"))
    elif len(carried) == 2:
        w.tensors.append(Tensor(f"{name}#1", x.shape, x.element))
    return Tensor(f"{name}#0", x.shape, x.element)


def row_by_row(w, x):
    if not x.rank or x.shape[0] > 9 or 0 in x.shape:
        return None
    opening, name, counter, (whole,) = _loop(w, x.shape[0], [(x.name, x.type)])
    with w.region(opening):
        rest = x.shape[1:]
        window = f"[{listed([counter, *[0] * len(rest)])}] [{w.mixed([1, *rest])}] {[1] * x.rank}"
        source = w.choice([whole, x.name])
        row = _changed(w, w.tensor(f"tensor.extract_slice {source}{window} : {x.type} to {{}}", rest, x.element))
        updated = w.define(f"tensor.insert_slice {row} into {whole}{window} : {row.type} into {x.type}")
        w.line(f"scf.yield {updated} : {x.type}")
    return Tensor(f"{name}#0", x.shape, x.element)


def branch(w, x):
    if 0 in x.shape or w.chance(0.6):
        value = w.scalar_argument(element := w.choice(["i32", "f32"])), element
    else:
        table = w.argument([2], w.choice(["i32", "f16"]))
        value = w.define(f"tensor.extract {table}[{w.index(1)}] : {table.type}"), table.element
    condition = scalars.compare(w, value, scalars.constant(w, value[1]))[0]
    if w.chance(0.25):
        return w.tensor(
            f"arith.select {condition}, {x}, {structured.operand(w, x.shape, x.element)} : {{}}", x.shape, x.element
        )
    name = w.fresh()
    for opening in (f"{name} = scf.if {condition} -> {x.type} {{", "else {"):
        with w.region(opening):
            w.line(f"scf.yield {_changed(w, x) if w.chance(0.7) else x} : {x.type}")
    return Tensor(name, x.shape, x.element)
