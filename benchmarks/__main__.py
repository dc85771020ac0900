"""Runs the benchmark, prints its tables in Markdown, and saves them and a chart."""

import argparse
import gc
import itertools
import os
import platform
from pathlib import Path

import torch
from matplotlib.figure import Figure

import gradrail
from benchmarks.measure import steady_the_allocator
from benchmarks.tables import PEERS, TABLES, Row, in_markdown
from benchmarks.workloads import WORKLOADS
from gradrail._targets.native import _kernels


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, regime in zip(figure.subplots(1, 2, sharey=True), ["active", "calm"], strict=True):
        chosen = [row for row in rows if (row["dtype"], row["regime"]) == ("float32", regime)]
        for index, peer in enumerate(PEERS):
            ratios = [float(row[peer].split("x")[0] or "nan") for row in chosen]
            axes.bar([x + 0.2 * index - 0.3 for x in range(len(chosen))], ratios, 0.2, label=peer)
        axes.axhline(1, color="black", linewidth=1)
        axes.set_xticks(range(len(chosen)), [row["workload"] for row in chosen], fontsize=9)
        axes.set(title=f"float32, {regime}", yscale="log")
        axes.set_yticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
    figure.axes[0].set_ylim(bottom=0.8)
    figure.axes[0].set_ylabel("peer's time / gradrail's")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=110)


def main() -> None:
    names = [table.__name__ for table in TABLES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--out", type=Path, default=Path("out"))
    arguments = parser.parse_args()
    # With ATEN_CPU_CAPABILITY=avx2, torch and gradrail both leave AVX-512 unused.
    capability = torch.backends.cpu.get_cpu_capability()
    simd = _kernels.choose_simd({"DEFAULT": "baseline", "AVX2": "avx2"}.get(capability))
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    steady_the_allocator()
    lines: list[str] = []

    def say(line: str) -> None:
        print(line, flush=True)
        lines.append(line)

    say(f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__} on {capability}")
    say(f"gradrail {gradrail.__version__} on {simd}")
    say("A ratio marked ! falls short of its target.")
    for table in [table for table in TABLES if table.__name__ in arguments.tables]:
        # Or each collection before a measurement would walk all that JAX and torch hold.
        gc.collect()
        gc.freeze()
        shown, kept = itertools.tee(table(arguments.workloads))
        for line in in_markdown(table, shown):
            say(line)
        if table.__name__ == "clip":
            draw(list(kept), arguments.out / "benchmark.png")
    (arguments.out / "benchmark.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
