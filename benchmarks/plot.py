"""Draw the results of gpu.py: a dot for each problem, at its speed relative to the fastest peer.

    python benchmarks/plot.py FILE.json ... --out FILE.svg [--only GROUP ...]

It needs the `plot` extra, and no GPU.
"""

import argparse
import json
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

TITLES = {
    "drawn_gemm": "GEMM",
    "conv_networks": "Convolution",
    "prefill": "Attention, head size 128",
    "prefill_other_heads": "Attention, other heads",
    "decode": "Paged decode",
    "attention_backward": "Attention's gradients",
    "rows": "Norms and softmax",
    "long_rows": "The same, longer rows",
    "rows_backward": "Their gradients",
    "image_norms": "Batch and group norm",
    "pooling": "Pooling",
}
TICKS = (0.25, 0.5, 0.7, 1, 1.4, 2, 3, 4, 6, 8)


def plot(cases: Sequence[dict[str, Any]], path: Path, only: Sequence[str] | None = None) -> None:
    """Each case names its "gpu"."""
    groups = {name: [x for x in cases if x["group"] == name] for name in only or (x["group"] for x in cases)}
    figure = Figure(figsize=(8, 1.1 + 0.36 * len(groups)), layout="constrained")
    axes, jitter, labels = figure.subplots(), random.Random(0), []
    for line, (name, own) in enumerate(groups.items()):
        speeds, peers = [x["speed"] for x in own], {x["peer"].removesuffix(" eager").partition(".")[0] for x in own}
        gpus = ", ".join(sorted({x["gpu"].removeprefix("NVIDIA ").partition(" 80GB")[0] for x in own}))
        labels.append(f"{TITLES.get(name, name)} ({len(own)}, {gpus}), against {', '.join(sorted(peers))}")
        heights = [line + jitter.uniform(-0.22, 0.22) for _ in speeds]
        axes.plot(speeds, heights, "o", color="C0", alpha=0.55, markersize=4, markeredgewidth=0)
        axes.plot(statistics.geometric_mean(speeds), line, "|", color="black", markersize=17, markeredgewidth=1.6)
        place = {"xytext": (-6, 0), "textcoords": "offset points", "ha": "right", "va": "center"}
        axes.annotate(f"{min(speeds):.2f}", (min(speeds), line), fontsize=8, color="C3", **place)
    shown = [x["speed"] for own in groups.values() for x in own]
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{x:g}" for x in TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(groups)), labels, fontsize=9)
    axes.set(xlim=(min(*shown, 1) / 1.25, max(*shown, 1) * 1.1), ylim=(len(groups) - 0.5, -0.5))
    axes.set_xlabel("The peer's time over ours. Bars are geomeans; the slowest is in red.", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ck_mlir"}):  # small, and the same on each run
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="from gpu.py --json")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", metavar="GROUP", help="the groups to show, in order")
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.files]
    cases = [case | {"gpu": run["gpu"]} for run in runs for case in run["cases"]]
    if missing := set(arguments.only or ()) - {case["group"] for case in cases}:
        parser.error(f"no file has the group {min(missing)}.")
    plot(cases, arguments.out, arguments.only)


if __name__ == "__main__":
    main()
