"""Draws figures as bars."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


def bars(panels: Mapping[str, Mapping[str, float]], baseline: str, unit: str, path: Path) -> None:
    """The panels share one scale. Each bar also shows its ratio to `baseline`."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (title, values) in zip(
        figure.subplots(1, len(panels), sharex=True, sharey=True), panels.items(), strict=True
    ):
        colours = ["#1f6fb2" if name.startswith("toolbound") else "#b0b6bd" for name in values]
        drawn = axes.barh([name.replace("`", "") for name in values], list(values.values()), color=colours)
        labels = [f"{value:.2f} ({value / values[baseline]:.2f}×)" for value in values.values()]
        axes.bar_label(drawn, labels, padding=3, fontsize=9)
        axes.set(title=title, xlabel=unit)
        axes.margins(x=0.35)
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
