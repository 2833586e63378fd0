"""Bar charts: single calls against the memory bandwidth, and complete jobs against eager mode."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from results import Results, Row

BLUE, ORANGE, GREY = "#1f6feb", "#e8a33d", "#b8bfc7"

# For each row that has a bar: its position among the rows, the bar's length and its label.
Bars = list[tuple[int, float, str]]


def chart(rows: list[Row], series: dict[tuple[str, str], Bars], measure: str) -> Axes:
    """The keys of `series` are a name for the legend, and a colour."""
    figure = Figure(figsize=(8.5, 1.3 + 0.42 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(series)
    for place, ((name, colour), bars) in enumerate(series.items()):
        positions = [row - 0.4 + (place + 0.5) * height for row, _, _ in bars]
        drawn = axes.barh(positions, [x for _, x, _ in bars], height, color=colour, label=name)
        axes.bar_label(drawn, [label for _, _, label in bars], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.25)
    axes.set_xlabel(measure)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return axes


def save(axes: Axes, path: Path) -> None:
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(path, dpi=110, metadata={"Software": None} if path.suffix == ".png" else None)


def card_of(results: Results) -> str:
    return results.hardware.split(" (")[0]


def plot_calls(results: Results, path: Path) -> None:
    rows = [row for row in results.rows if row.nbytes]
    shares = [(i, row.share(results.limit), row.speedup) for i, row in enumerate(rows)]
    series = {
        ("add2", BLUE): [(i, share, f"{speedup:.2f}x") for i, share, speedup in shares],
        ("eager torch", GREY): [(i, share / speedup, "") for i, share, speedup in shares],
    }
    measure = f"share of the memory bandwidth ({results.limit / 1e3:,.0f} GB/s)"
    save(chart(rows, series, f"{measure}, on {card_of(results)}"), path)


def plot_jobs(results: Results, path: Path) -> None:
    rows = sorted(results.rows, key=lambda x: ("compile" not in x.microseconds, -x.speedup))

    def bar(place: int, row: Row, name: str) -> tuple[int, float, str]:
        speed = row.microseconds["torch"] / row.microseconds[name]
        check = "identical" if row.note.startswith("bits equal") else "check failed"
        results = f", {check}" * (name == "add2")
        return place, speed, f"{speed:.2f}x, {row.figures['first s'][name]:.0f} s to start{results}"

    def bars(name: str) -> Bars:
        return [bar(i, row, name) for i, row in enumerate(rows) if name in row.microseconds]

    series = {
        ("add2, and whether its results equal eager's", BLUE): bars("add2"),
        ("torch.compile, where timed, which changes results", ORANGE): bars("compile"),
    }
    axes = chart(rows, series, f"speed of a step relative to eager mode, on {card_of(results)}")
    axes.axvline(1, color=GREY, linewidth=1, zorder=0)
    save(axes, path)
