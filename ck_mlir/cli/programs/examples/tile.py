"""ck_tile's examples, and their flags."""

from __future__ import annotations

from dataclasses import replace

import ck_mlir as ck
from ck_mlir.cli.parsing.assignments import Assignment, flag, whole
from ck_mlir.cli.parsing.positionals import Field, Values, choice, integer, real
from ck_mlir.cli.problems import fmha, fmha_flags, tile_rows
from ck_mlir.cli.programs.examples.example import TileExample, named
from ck_mlir.cli.running import example_lines, instances


def _harness(prints_name: str) -> list[Assignment]:
    return [
        (integer("v", "1 compares the result with numpy; 0 does not", most=2), "1"),
        (flag("kname", "1 puts the schedule in the line of results"), prints_name),
        (integer("warmup", "launches before timing"), "5"),
        (integer("repeat", "launches to time", least=1), "20"),
    ]


def _unused(help: str, *flags: tuple[str, str]) -> list[Assignment]:
    return [(Field(name, help, str), default) for name, default in flags]


def _key_splits(values: Values) -> list[ck.Schedule]:
    """With no scores the kernel only fills its results, and has nothing to split."""
    has_scores = any(values["queries"]) and any(values["keys"])
    return instances.split_k(values["num_splits"] * has_scores, sweep=())


_FMHA = [
    (fmha_flags.MODE, "0"),
    (whole("b", "sequences in the batch", least=1), "2"),
    (whole("h", "heads of the queries", least=1), "8"),
    (whole("h_k", "heads of the keys and values, which divide -h; -1 is -h", least=-1), "-1"),
    (fmha_flags.lengths("s", "queries in a sequence", least=0), "3328"),
    (fmha_flags.lengths("s_k", "keys in a sequence; -1 is -s"), "-1"),
    (whole("d", "the head size of the queries and keys", least=1), "128"),
    (whole("d_v", "the head size of the values; -1 is -d", least=-1), "-1"),
    (flag("iperm", "1 stores the inputs as [b, h, s, d], and 0 as [b, s, h, d]"), "1"),
    (flag("operm", "the same for the output"), "1"),
    (fmha_flags.BIAS, "n"),
    (fmha_flags.MASK, "0"),
    (replace(choice("prec", ["fp16", "bf16", "fp8", "bf8"]), help="fp16 or bf16; there is no 8-bit kernel"), "fp16"),
    (integer("seed", "of the data and of drawn lengths; 0 is a new one each time", most=2**32 - 1), "11939"),
    (real("p_drop", "must be 0, since there is no dropout"), "0"),
    *_unused("is only for dropout", ("drop_seed", "1"), ("drop_offset", "0"), ("drop_prefs", "0")),
    (choice("timer", ["gpu", "cpu"]), "gpu"),
    *_harness(prints_name="0"),
]
_FORWARD = [
    *_FMHA,
    (real("scale_s", "scales the scores; 0 is 1 / sqrt(d)"), "0"),
    (real("logits_soft_cap", "bounds the scores by tanh; 0 does not"), "0"),
    (fmha_flags.lengths("s_kpad", "the room for each sequence's keys; -1 packs them"), "-1"),
    (replace(choice("vlayout", ["r", "c"]), help="r stores a head of V as [s, d], and c as [d, s]"), "r"),
    (flag("lse", "1 also stores the logarithm of each row's sum"), "0"),
    (fmha_flags.init(fmha_flags.FORWARD_DATA), "uf"),
    (whole("num_splits", "workgroups that share the keys; 0 leaves that to the library", most=128), "1"),
    (whole("page_block_size", "keys in a page of the cache; 0 has no pages"), "0"),
    (flag("cache_batch_idx", "1 finds each sequence's keys through an index"), "0"),
    (whole("s_knew", "must be 0, since no kernel appends to the cache", least=-1), "0"),
    (whole("rotary_dim", "must be 0 or less, for the same reason", least=-1), "0"),
    *_unused("is only for -rotary_dim", ("rotary_interleaved", "1")),
    (replace(choice("squant", ["auto", "0", "1"]), help="must be auto or 0, since 1 is for fp8"), "auto"),
    *_unused("is only for fp8", *((f"range_{x}", "1" if x == "p" else "16") for x in "qkvpo")),
]
_BACKWARD = [
    *_FMHA,
    (real("scale", "scales the scores; 0 is 1 / sqrt(d)"), "0"),
    (fmha_flags.init(fmha_flags.BACKWARD_DATA), "1"),
    (flag("dbias", "must be 0, since the bias gets no gradient"), "0"),
    (flag("deterministic", "0 or 1; either way every run gives the same bits"), "0"),
]
_LAYER_NORM = [
    (whole("m", "rows"), "3328"),
    (whole("n", "elements in a row", least=1), "4096"),
    (whole("stride", "elements from one row to the next; -1 is -n", least=-1), "-1"),
    (real("e", "epsilon"), "1e-5"),
    (flag("save_mv", "1 also stores each row's mean and inverse deviation"), "0"),
    (choice("prec", ["fp16", "bf16"]), "fp16"),
    *_harness(prints_name="1"),
]

EXAMPLES = {
    "fmha_fwd": TileExample(
        "ck_tile's attention",
        fmha.forward,
        [],
        {},
        named("tile_example_fmha_fwd"),
        partitions=_key_splits,
        perf=example_lines.fmha_forward,
        flags=_FORWARD,
        settle=fmha_flags.settle_forward,
    ),
    "fmha_bwd": TileExample(
        "the gradients of ck_tile's attention",
        fmha.backward,
        [],
        {},
        named("tile_example_fmha_bwd"),
        perf=example_lines.fmha_backward,
        flags=_BACKWARD,
        settle=fmha_flags.settle_backward,
    ),
    "layernorm2d_fwd": TileExample(
        "ck_tile's layer norm",
        tile_rows.layer_norm,
        [],
        {"init": 2},
        named("tile_example_layernorm2d_fwd"),
        tile_rows.LAYER_NORM_DATA,
        perf=example_lines.layer_norm,
        flags=_LAYER_NORM,
    ),
}
