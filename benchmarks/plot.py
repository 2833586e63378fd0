"""A bar chart of add2 and torch."""

from pathlib import Path

from matplotlib.figure import Figure

from results import Results, Row

OURS, THEIRS = "#1f6feb", "#b8bfc7"


def plot(results: Results, path: Path, rows: list[Row] | None = None) -> None:
    """Shares of the limit; if no row moves enough bytes to have one, speed relative to torch."""
    rows = rows or [row for row in results.rows if row.nbytes] or results.rows
    by_limit = all(row.nbytes for row in rows)
    ours = [row.share(results.limit) if by_limit else row.speedup for row in rows]
    theirs = [value / row.speedup for value, row in zip(ours, rows, strict=True)]

    figure = Figure(figsize=(8, 1.3 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([i - 0.2 for i in range(len(rows))], ours, 0.4, color=OURS, label="add2")
    axes.barh([i + 0.2 for i in range(len(rows))], theirs, 0.4, color=THEIRS, label="eager torch")
    axes.bar_label(bars, [f"{row.speedup:.1f}x" for row in rows], padding=3, fontsize=8, color=OURS)
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlim(0, 1.1 * max(*ours, *theirs))
    axes.set_xlabel(
        f"share of the memory limit ({results.limit / 1e3:,.0f} GB/s)"
        if by_limit
        else "speed relative to torch"
    )
    axes.set_title(results.hardware.split(" (")[0], loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
    figure.savefig(path, dpi=110, metadata={"Software": None} if path.suffix == ".png" else None)
