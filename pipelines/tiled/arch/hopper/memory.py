"""Global memory on Hopper."""

from __future__ import annotations

from iree.compiler.dialects import arith, llvm

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.memory import GlobalMemory
from ck_mlir.symbolic import Index, Mask


class PredicatedMemory(GlobalMemory):
    """A masked store is one predicated instruction: a branch would keep an epilogue's passes apart."""

    def load_or_zeros(self, name: str, offset: Index, mask: Mask, count: int) -> Value:
        """Predicated too, which spares a choice of address before it and one of each word after it."""
        if mask.is_always:
            return self.load(name, offset, mask, count)
        size, word = count * self.regions[name].dtype.size, mlir.integer(32)
        words = max(size // 4, 1)
        kind, results = f"v{words}.b32" if words > 1 else f"u{8 * size}", [f"${i}" for i in range(words)]
        text = "".join(f"mov.b32 {x}, 0; " for x in results)
        text += f"@${words} ld.global.nc.{kind} {{{', '.join(results)}}}, [${words + 1}];"
        operands, several = [self._builder.test(mask), self.pointer(name, offset)], [word] * words
        result = llvm.StructType.get_literal(several) if words > 1 else word
        loaded = llvm.inline_asm(result, operands, text, f"{'=r,' * words}b,l")
        if words > 1:
            return vectors.pack([llvm.extractvalue(word, loaded, [i]) for i in range(words)])
        return arith.trunci(vectors.words(size), loaded) if size < 4 else loaded

    def store(self, name: str, offset: Index, mask: Mask, value: Value) -> None:
        if mask.is_always:
            super().store(name, offset, mask, value)
            return
        size = vectors.length(value) * self.regions[name].dtype.size
        words = vectors.bitcast(value, vectors.of(max(size // 4, 1), mlir.integer(8 * min(size, 4))))
        data = [vectors.item(words, i) for i in range(vectors.length(words))]
        if size < 4:
            data = [arith.extui(mlir.integer(32), *data)]
        kind = f"v{len(data)}.b32" if size > 4 else f"b{8 * size}"
        text = f"@$0 st.global.{kind} [$1], {{{', '.join(f'${2 + i}' for i in range(len(data)))}}};"
        operands = [self._builder.test(mask), self.pointer(name, offset), *data]
        llvm.inline_asm(None, operands, text, f"b,l,{'r,' * len(data)}~{{memory}}", has_side_effects=True)
