"""Writes a run's figures into docs/performance.md, as a table and a plot for each section."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure as Canvas

DOCS = Path(__file__).parent.parent / "docs"
US = "timeoutmap"

HEADLINES = [
    "Refresh, 1k keys",
    "Refresh, 1M keys",
    "Memory per key, 1M keys",
    "200k timeouts, to the last callback, per key",
    "Lateness among 1M beating keys, p99",
    "Heartbeat with `seen_at`",
    "Heartbeat on Redis",
    "`get` on Redis",
    "`Presence.heartbeat`, 1k users",
    "Heartbeat with `learn`, 1k keys",
    "Fire a job, 2k in SQLite",
]
"""The measures whose rows also open the page."""


class Figure(NamedTuple):
    measure: str
    contender: str
    value: float
    unit: str

    def __str__(self):
        return f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"


def by_measure(figures):
    measures = defaultdict(dict)
    for figure in figures:
        measures[figure.measure][figure.contender] = figure
    return measures


def table(figures):
    lines = [f"| Measure | {US} | Others, and how many times ours that is |", "| --- | --- | --- |"]
    for measure, contenders in by_measure(figures).items():
        if ours := contenders.pop(US, None):
            others = [
                f"{name} {figure}"
                + (f" (**{figure.value / ours.value:.2g}×**)" if ours.value else "")
                for name, figure in sorted(contenders.items(), key=lambda item: item[1].value)
            ]
            row = f"| {measure} | {ours} {ours.unit} | {'; '.join(others)} |"
            lines.append(re.sub(r"\d\.?\d*e\+\d+", lambda big: f"{float(big[0]):,.0f}", row))
    return "\n".join(lines)


def plot(figures, path):
    panels = [item for item in by_measure(figures).items() if len(item[1]) > 1][:6]
    sizes = [len(contenders) + 1 for _, contenders in panels]
    canvas = Canvas(figsize=(7.5, 0.3 * sum(sizes) + 0.3), layout="constrained")
    grid = canvas.subplots(len(panels), squeeze=False, height_ratios=sizes)
    for [axes], (measure, contenders) in zip(grid, panels, strict=True):
        ranked = sorted(contenders.values(), key=lambda figure: -figure.value)
        colours = ["#0b7a5b" if figure.contender == US else "#b4bcc4" for figure in ranked]
        bars = axes.barh([f.contender for f in ranked], [f.value for f in ranked], color=colours)
        axes.bar_label(bars, [f"{figure} {figure.unit}" for figure in ranked], padding=4)
        axes.set_title(measure, loc="left", fontsize=10, fontweight="bold")
        axes.set_xlim(0, ranked[0].value * 1.2)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.savefig(path, dpi=90)


def publish(section, figures):
    """Replace the table that follows the section's plot."""
    page, image = DOCS / "performance.md", f"images/speed-{section}.png"
    plot(figures, DOCS / image)
    place = re.compile(rf"({re.escape(image)}\))\n+(?:(?:\|.*\n)+\n?)?")
    text = place.sub(lambda found: f"{found[1]}\n\n{table(figures)}\n\n", page.read_text("utf-8"))
    page.write_text(with_headlines(text).rstrip() + "\n", "utf-8")


def with_headlines(text):
    """Fill the page's first table from the rows of the others."""
    opening, _, rest = text.partition("\n## The map\n")
    rows = {line.split(" | ")[0].removeprefix("| "): line for line in rest.splitlines()}
    lines = [table([]), *(rows[measure] for measure in HEADLINES if measure in rows)]
    opening = re.sub(r"(?m)(?:^\|.*\n)+", lambda _: "\n".join(lines) + "\n", opening)
    return f"{opening}\n## The map\n{rest}"
