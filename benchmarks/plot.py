"""Bar charts of add2, eager torch and, where it was timed, torch.compile."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from results import Results, Row

COLOURS = {"add2": "#1f6feb", "torch.compile": "#e8a33d", "eager torch": "#b8bfc7"}


def speedups(row: Row) -> dict[str, float]:
    """Over eager torch."""
    found = {"add2": row.speedup, "eager torch": 1}
    if row.over_compile:
        found["torch.compile"] = row.speedup / row.over_compile
    return found


def rows_to_draw(results: Results) -> list[Row]:
    return [row for row in results.rows if row.nbytes] or results.rows


def draw(axes: Axes, results: Results) -> None:
    """Shares of the limit; if no row moves enough bytes to have one, speed relative to torch."""
    rows = rows_to_draw(results)
    by_limit = all(row.nbytes for row in rows)
    eager = [row.share(results.limit) / row.speedup if by_limit else 1 for row in rows]
    names = [name for name in COLOURS if any(name in speedups(row) for row in rows)]
    height = 0.8 / len(names)
    for place, name in enumerate(names):
        timed = {i: speedups(row)[name] for i, row in enumerate(rows) if name in speedups(row)}
        positions = [i - 0.4 + (place + 0.5) * height for i in timed]
        lengths = [speedup * eager[i] for i, speedup in timed.items()]
        bars = axes.barh(positions, lengths, height, color=COLOURS[name], label=name)
        if name != "eager torch":
            axes.bar_label(bars, [f"{x:.2f}x" for x in timed.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.1)
    measure = (
        f"share of the memory limit ({results.limit / 1e3:,.0f} GB/s)"
        if by_limit
        else "speed relative to eager torch"
    )
    axes.set_xlabel(f"{measure}, on {results.hardware.split(' (')[0]}")
    axes.spines[["top", "right"]].set_visible(False)


def plot(panels: dict[str, Results], path: Path) -> None:
    """Each under its title, one above the other."""
    heights = [len(rows_to_draw(results)) for results in panels.values()]
    figure = Figure(
        figsize=(8, 0.4 + 0.9 * len(panels) + 0.45 * sum(heights)), layout="constrained"
    )
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, results) in zip(column, panels.items(), strict=True):
        draw(axes, results)
        axes.set_title(title, loc="left")
    bars, names = column[0].get_legend_handles_labels()
    figure.legend(bars, names, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None} if path.suffix == ".png" else None)
