"""Fills in the C files of this folder with one kernel's arguments, variants and code."""

from __future__ import annotations

import hashlib
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from string import Template

from ck_mlir import dtypes, symbolic
from ck_mlir.arguments import refuse
from ck_mlir.artifacts.header import syntax
from ck_mlir.artifacts.parts import Parts
from ck_mlir.dtypes import DType
from ck_mlir.errors import OperandError
from ck_mlir.pipelines.program import FIRST_TILE, GROUPS, TILES, Argument, Entry, Kind, Limit, widest_grid
from ck_mlir.signature import ALIGNMENT, MAX_EXTENT, Extent, Parameter, Role

_FIRST_LINE = "/* Written by ck_mlir's kernel.save, which will replace it."
_NAME = re.compile(r"[A-Za-z](?:_?[A-Za-z0-9]){0,63}")  # C++ reserves two underscores in a row
_PRIVATE = "ckm_"  # in the C files, the start of each name that a header keeps to itself


def is_written_by_us(content: bytes) -> bool:
    return content.startswith(_FIRST_LINE.encode())


def write(parts: Parts, name: str) -> bytes:
    """The header whose public names start with `name`."""
    program = parts.program
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        refuse(name, "header", 'a name such as "ffn_up": up to 64 letters and digits, with single underscores between')
    if program.schedule.pipeline != "tiled":
        raise OperandError(
            f"only IREE's runtime can launch this kernel of the iree pipeline, for {program.target}. "
            "Save it without header=, or compile it for a GPU with pipeline='tiled'."
        )
    return _Writer(parts, name).header().encode()


class _Writer:
    def __init__(self, parts: Parts, name: str) -> None:
        self._parts, self._program, self._signature = parts, parts.program, parts.program.signature
        self._name, self._private = name, f"ck_mlir_{name}_"
        signature = self._signature
        self._sizes = [*signature.symbols, GROUPS, TILES, FIRST_TILE.name]
        self._kernels = [dispatch for entry in self._program.entries for dispatch in entry.dispatches]
        # A run-time offset is read off its tensor's address, unless it is a size or a stride too.
        shapes, strides = [p.tensor.shape for p in signature.tensors], [p.tensor.strides for p in signature.tensors]
        self._stated = [x for x in dict.fromkeys(itertools.chain(*shapes, *strides)) if isinstance(x, str)]
        given = [x for x in self._stated if not signature.promise(x).factors]
        names = [p.name + "_bits" * (p in signature.scalars and _is_given_as_bits(p.dtype)) for p in signature]
        members = syntax.identifiers([*names, *given])
        self._parameter_members = dict(zip(signature, members, strict=False))
        self._size_members = dict(zip(given, members[len(names) :], strict=True))

    def header(self) -> str:
        program, signature, binary = self._program, self._signature, self._parts.binary
        entries, is_grouped = program.entries, signature.grouped
        about = [self._parts.title, f"for {program.target}, with {program.schedule}"]
        limits = {
            "tensors": len(signature.tensors),
            "scalars": len(signature.scalars),
            "symbols": len(signature.symbols),
            "rank": max(len(p.tensor.shape) for p in signature.tensors),
            "variants": len(entries),
            "kernels": len(self._kernels),
            "launches": max(len(x.dispatches) for x in entries),
            "workspaces": max(len(x.workspaces) for x in entries),
            "slots": max(len(_slots(x.arguments)) for x in entries),
            "columns": len(entries[0].columns),
            "alignment": ALIGNMENT,
            "largest": MAX_EXTENT,
        }
        files = ["interface", "hip" if program.target.is_amd else "cuda", "kernel", "checks", "launch"]
        text = "\n".join((resources.files(__package__) / f"{x}.h.in").read_text() for x in files)
        return Template(text.replace(_PRIVATE, self._private)).substitute(
            first_line=_FIRST_LINE,
            name=self._name,
            # Another kernel of the same name is then a compiler's error, and is not skipped.
            guard=self._private + hashlib.sha256(binary.vmfb).hexdigest()[:16],
            about="\n * ".join(syntax.comment(line) for x in about for line in textwrap.wrap(x, 110)),
            members=_indented(self._members()),
            stream="struct ihipStream_t" if program.target.is_amd else "struct CUstream_st",
            given="*groups, size_t count" if is_grouped else "*arguments",
            passed="groups, count" if is_grouped else "arguments, 1",
            limits=_indented((f"{self._private}{key} = {value}," for key, value in limits.items())),
            code=syntax.words(binary.hsaco or (binary.assembly or "").encode()),
            tensors=_indented(map(self._tensor_type, signature.tensors)),
            kernels=_indented(self._kernel_rows()),
            variants=_indented(map(self._variant, entries)),
            reading=_indented(self._reading()),
            promises=_indented(self._promises()),
            classes=_indented((x for i, entry in enumerate(entries) for x in self._size_class(i, entry))),
            group_tiles=_indented((x for i, entry in enumerate(entries) for x in self._group_tiles(i, entry))),
            planning=_indented((x for i, entry in enumerate(entries) for x in self._planning(i, entry))),
        )

    def _members(self) -> Iterator[str]:
        for parameter, member in self._parameter_members.items():
            if parameter in self._signature.scalars:
                declared, about = f"{_scalar_type(parameter.dtype)} {member};", str(parameter.dtype)
            else:
                tensor, role = parameter.tensor, parameter.role
                declared = f"{'const ' * (role is Role.INPUT)}void *{member};"
                shape, strides = (", ".join(self._shown(x) for x in xs) for xs in (tensor.shape, tensor.strides))
                about = f"{role.value}: {tensor.dtype}[{shape}] with strides ({strides})"
                if tensor.offset == 0:
                    about += f", aligned to {ALIGNMENT} bytes"
                elif isinstance(tensor.offset, int) or tensor.offset in self._stated:
                    about += f", {self._shown(tensor.offset)} elements past a multiple of {ALIGNMENT} bytes"
            yield f"{declared} /* {syntax.comment(about)} */"
        yield from (f"int64_t {member};" for member in self._size_members.values())

    def _shown(self, extent: Extent) -> str:
        if isinstance(extent, str) and (promise := self._signature.promise(extent)).factors:
            factors = "*".join([*map(self._shown, promise.factors), *[str(promise.times)] * (promise.times > 1)])
            total = f"({factors} {'-+'[promise.plus > 0]} {abs(promise.plus)})" if promise.plus else factors
            return total if promise.over == 1 else f"({total} / {promise.over})"
        return self._size_members[extent] if isinstance(extent, str) else str(extent)

    def _reading(self) -> Iterator[str]:
        members = self._parameter_members
        for i, p in enumerate(self._signature.tensors):
            yield f"group->addresses[{i}] = (uintptr_t)given->{members[p]};"
        for i, p in enumerate(self._signature.scalars):
            yield f"memcpy(&group->scalars[{i}], &given->{members[p]}, sizeof given->{members[p]});"
        for name, member in self._size_members.items():
            yield f"group->sizes[{self._sizes.index(name)}] = given->{member};"

    def _extent(self, extent: Extent) -> str:
        return f"~{self._sizes.index(extent)}" if isinstance(extent, str) else syntax.integer(extent)

    def _tensor_type(self, parameter: Parameter) -> str:
        tensor = parameter.tensor
        finds_offset = isinstance(tensor.offset, str) and tensor.offset not in self._stated
        flags = parameter.role is not Role.INPUT, parameter.role is Role.ACCUMULATE
        fields = [
            *(str(x).lower() for x in (*flags, parameter.name in self._parts.in_place, finds_offset)),
            str(dtypes.IN_TENSORS.index(tensor.dtype)),
            str(len(tensor.shape)),
            str(tensor.dtype.size),
            "INT64_MAX" if tensor.is_static else syntax.integer(self._program.max_dynamic_bytes or 2**63 - 1),
            self._extent(tensor.offset),
            *(syntax.braced(map(self._extent, x)) for x in (tensor.shape, tensor.strides)),
        ]
        return f"{syntax.braced(fields)}, /* {self._parameter_members[parameter]} */"

    def _kernel_rows(self) -> Iterator[str]:
        target = self._program.target
        for x in self._kernels:
            numbers = x.threads, x.dynamic_lds_bytes(target), widest_grid(target, x.threads)
            yield syntax.braced([syntax.string(x.symbol), *map(syntax.integer, numbers)]) + ","

    def _variant(self, entry: Entry) -> str:
        sources = {
            Kind.TENSOR: [p.name for p in self._signature.tensors],
            Kind.WORKSPACE: list(entry.workspace_bytes),
            Kind.TABLE: ["table"],
            Kind.SCALAR: [p.name for p in self._signature.scalars],
            Kind.SIZE: self._sizes,
        }

        def listed(slots: Sequence[tuple[Argument, int]]) -> str:
            rows = [f"{{{self._private}{x.kind.name}, {sources[x.kind].index(x.name)}, {word}}}" for x, word in slots]
            return syntax.braced(rows or ["{0, 0, 0}"])

        slots = _slots(entry.arguments)
        multiples = syntax.braced(syntax.integer(entry.multiples.get(x, 1)) for x in self._signature.symbols)
        fields = syntax.braced([multiples, str(len(slots)), listed(slots), listed([(x, 0) for x in entry.columns])])
        return f"/* {syntax.comment(entry.function)} */\n{textwrap.fill(fields, 114, subsequent_indent=' ')},"

    def _arithmetic(self) -> syntax.Arithmetic:
        return syntax.Arithmetic(self._private, {name: f"sizes[{i}]" for i, name in enumerate(self._sizes)})

    def _promises(self) -> Iterator[str]:
        block, prefix = self._arithmetic(), self._private
        for promise in self._signature.promises:
            size = f"sizes[{self._sizes.index(promise.name)}]"
            if promise.factors:
                value = block.value(
                    symbolic.product(map(symbolic.index, promise.factors)) * promise.times + promise.plus
                )
                yield f"{size} = {prefix}quotient({value}, {promise.over});"
            bounds = f"{promise.least or 0}, {promise.most or MAX_EXTENT}"
            yield f"if (!{prefix}isBetween({size}, {bounds}) || {size} % {promise.multiple or 1}) return false;"

    def _size_class(self, number: int, entry: Entry) -> Iterator[str]:
        block = self._arithmetic()

        def holds(limit: Limit) -> str:
            bounds = map(syntax.integer, (limit.least, 2**63 - 1 if limit.most is None else limit.most))
            return f"{self._private}isBetween({block.value(limit.measure)}, {', '.join(bounds)})"

        if tests := [f"if ({' && '.join(map(holds, region))}) return true;" for region in entry.regions]:
            yield from _case(number, block, [*tests, "return false;"])

    def _group_tiles(self, number: int, entry: Entry) -> Iterator[str]:
        if entry.group_tiles is not None:
            block = self._arithmetic()
            yield from _case(number, block, [f"return {block.value(entry.group_tiles)};"])

    def _planning(self, number: int, entry: Entry) -> Iterator[str]:
        block, prefix = self._arithmetic(), self._private
        first = sum(len(x.dispatches) for x in self._program.entries[:number])
        counters = [x for x in dict.fromkeys(entry.counters) if not (x.is_constant and int(x) <= MAX_EXTENT)]
        calls = [f"{prefix}count({block.value(x)}, overflow);" for x in counters]
        calls += [f"{prefix}reserve(plan, {block.value(x)}, overflow);" for x in entry.workspaces]
        for kernel, dispatch in enumerate(entry.dispatches, first):
            calls.append(f"{prefix}append(plan, {kernel}, {', '.join(map(block.value, dispatch.grid_xy))}, overflow);")
        yield from _case(number, block, calls)


def _case(number: int, block: syntax.Arithmetic, statements: Sequence[str]) -> list[str]:
    return [f"if (variant == {number}) {{", _indented([*block.statements, *statements]), "}"]


def _slots(arguments: Sequence[Argument]) -> list[tuple[Argument, int]]:
    """A kernel's parameters: each pointer, and each word of each number."""
    return [(x, word) for x in arguments for word in range(x.words or 1)]


def _is_given_as_bits(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _scalar_type(dtype: DType) -> str:
    named = {dtypes.f32: "float", dtypes.f64: "double", dtypes.boolean: "bool"}
    return named.get(dtype, f"{'u' * (dtype.is_float or dtype.is_unsigned)}int{dtype.bits}_t")


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
