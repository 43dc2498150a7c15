#!/usr/bin/env python3
"""Draws docs/collectives.svg from the table of collectives in docs/performance.md. Needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot, rcParams

DOCS = Path(__file__).parent.parent / "docs"
OPERATORS = ["all_reduce", "all_gather", "all_to_all", "reduce_scatter", "broadcast"]
# The table's column of times, and how to draw it.
SERIES = [(2, "tensors in ordinary memory", "#1f6fb2"), (3, "tensors in the shared arena", "#e8923a")]
MPI_COLUMN = 4
BAR_WIDTH = 0.4


def rows_of(operator: str) -> list[list[str]]:
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith(f"| {operator} |")]


def main() -> None:
    # Text stays text, and the same table gives the same file.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ringops", "font.size": 9})
    figure, panels = pyplot.subplots(1, len(OPERATORS), figsize=(10, 3), sharey=True, layout="constrained")
    for panel, operator in zip(panels, OPERATORS, strict=True):
        rows = rows_of(operator)
        for shift, (column, label, color) in zip((-BAR_WIDTH / 2, BAR_WIDTH / 2), SERIES, strict=True):
            speedups = [float(row[MPI_COLUMN]) / float(row[column]) for row in rows]
            places = [index + shift for index in range(len(rows))]
            panel.bar(places, speedups, BAR_WIDTH, label=label, color=color)
        panel.axhline(1, color="black", linewidth=0.8, label="the fastest of five MPIs")
        panel.set_xticks(range(len(rows)), [row[1] for row in rows], fontsize=7)
        panel.set(title=operator, xlabel="bytes")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("speed-up on 2 CPU ranks")
    panels[0].yaxis.set_major_formatter("{x:g}x")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "collectives.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
