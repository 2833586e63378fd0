"""Rewrites the tables of docs/performance.md, and the README's chart, from benchmarks/data/."""

import argparse
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from results import Results, Row

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent / "docs"

# <!-- name.json: group; case --> ... <!-- end -->. With neither, all its rows.
SECTION = re.compile(r"(<!-- (\w+\.json)(?:: ([^>]*))? -->\n).*?(<!-- end -->)", re.DOTALL)

# The columns of the tables of complete jobs.
CONTENDERS = "enable", "fuse", "add2", "compile"
COSTS = {
    "GPU ms": "torch fuse add2 compile",
    "host ms": "torch fuse add2",
    "peak MB": "torch fuse",
    "reserved MB": "torch add2",
    "first s": "torch add2 compile",
}


def job_tables(results: Results) -> str:
    """The command's own tables are too wide for a page."""

    def speeds(row: Row) -> list[str]:
        times = row.microseconds
        ratios = (f"{times['torch'] / times[x]:.2f}x" if x in times else "" for x in CONTENDERS)
        replayed = row.figures["replayed %"]["add2"]
        return [row.case, f"{times['torch'] / 1e3:.1f}", *ratios, f"{replayed}%", row.note]

    def costs(row: Row) -> list[str]:
        def cell(heading: str, names: str) -> str:
            values = (row.figures[heading].get(x) for x in names.split())
            return " / ".join("-" if x is None else f"{x:,.{int(x < 200)}f}" for x in values)

        return [row.case, *(cell(*column) for column in COSTS.items())]

    def table(headings: list[str], cells: Callable[[Row], list[str]]) -> str:
        lines = [headings, ["---"] * len(headings), *map(cells, results.rows)]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    first = table(["job", "eager, ms", *CONTENDERS, "replayed", "add2's results"], speeds)
    headings = [f"{name}: {' / '.join(contenders.split())}" for name, contenders in COSTS.items()]
    return f"{first}\n\n{table(['job', *headings], costs)}"


def fill(section: re.Match[str]) -> str:
    start, name, chosen, end = section.groups()
    results = Results.read(HERE / "data" / name)
    results.rows = [dataclasses.replace(row, goal=None) for row in results.rows]
    if chosen:
        results.rows = [x for x in results.rows if {x.group, x.case} & set(chosen.split("; "))]
    if name == "jobs.json":
        return f"{start}`{results.command}` on {results.heading()}\n\n{job_tables(results)}\n{end}"
    tables = results.tables(with_mean=not chosen)
    return f"{start}`{results.command}` on {results.heading()}\n\n{tables}\n{end}"


def draw_chart() -> None:
    from plot import plot_jobs

    plot_jobs(Results.read(HERE / "data" / "jobs.json"), DOCS / "jobs.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if the page is stale")
    page = DOCS / "performance.md"
    old = page.read_text(encoding="utf-8")
    new = SECTION.sub(fill, old)
    if not parser.parse_args().check:
        page.write_text(new, encoding="utf-8")
        draw_chart()
    elif new != old:
        raise SystemExit(f"{page} is stale: run python benchmarks/report.py")
    print(f"{page} is up to date")


if __name__ == "__main__":
    main()
