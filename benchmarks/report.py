"""Rewrites the tables of docs/performance.md, and the README's chart, from benchmarks/data/."""

import argparse
import dataclasses
import re
from pathlib import Path

from results import Results

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent / "docs"

# <!-- name.json: group; case --> ... <!-- end -->. With neither, all its rows.
SECTION = re.compile(r"(<!-- (\w+\.json)(?:: ([^>]*))? -->\n).*?(<!-- end -->)", re.DOTALL)


def fill(section: re.Match[str]) -> str:
    start, name, chosen, end = section.groups()
    results = Results.read(HERE / "data" / name)
    results.rows = [dataclasses.replace(row, goal=None) for row in results.rows]
    if chosen:
        results.rows = [x for x in results.rows if {x.group, x.case} & set(chosen.split("; "))]
    tables = results.tables(with_mean=not chosen)
    return f"{start}`{results.command}` on {results.heading()}\n\n{tables}\n{end}"


def draw_chart() -> None:
    from plot import plot

    models, tokens = (Results.read(HERE / "data" / x) for x in ("models.json", "decode.json"))
    panels = {
        "A forward pass: enable() and fuse(model)": models,
        'A token of generate, or a forward pass: backend="add2"': tokens,
    }
    plot(panels, DOCS / "models.png")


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
