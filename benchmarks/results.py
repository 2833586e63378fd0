"""What a benchmark measured: as data, as JSON and as a table."""

import argparse
import json
import platform
import shlex
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Goal:
    """At least `value` of the memory limit, or `value` times the speed of the peer named `of`.

    Of "seconds", it is at most that many.
    """

    value: float
    of: str = "limit"
    also: Sequence[str] = ()  # Other contenders that have to be that much faster than the peer.


@dataclass
class Row:
    group: str
    case: str
    microseconds: dict[str, float]  # add2's first, then its main rival's, then other peers'.
    nbytes: int = 0  # Useful ones: each input once, each output once.
    goal: Goal | None = None
    note: str = ""
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # By heading, by contender.

    @property
    def ours(self) -> float:
        return next(iter(self.microseconds.values()))

    @property
    def speedup(self) -> float:
        return list(self.microseconds.values())[1] / self.ours

    @property
    def over_compile(self) -> float | None:
        return self.microseconds["compile"] / self.ours if "compile" in self.microseconds else None

    def share(self, limit: float) -> float:
        return self.nbytes / self.ours / limit

    def verdict(self, limit: float) -> str:
        if self.goal is None:
            return ""
        value, of = self.goal.value, self.goal.of
        if of == "seconds":
            return f"{value:g} s: {'met' if self.ours <= value * 1e6 else 'MISSED'}"
        reached = self.share(limit) if of == "limit" else self.microseconds[of] / self.ours
        wanted = f"{value:.2f} of the limit" if of == "limit" else f"{value:g}x {of}"
        if self.goal.also:
            times, names = self.microseconds, (next(iter(self.microseconds)), *self.goal.also)
            slow = " and ".join(name for name in names if times[of] / times[name] < value)
            return f"{wanted}: {f'MISSED by {slow}' if slow else 'met'}"
        return f"{wanted}: {'met' if reached >= value else 'MISSED'}"


@dataclass
class Results:
    hardware: str
    software: str
    command: str
    limit: float = 0  # Bytes a microsecond.
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def start(cls, device: str, limit: float = 0) -> "Results":
        import add2

        hardware = f"{_cpu_name()}, {torch.get_num_threads()} threads"
        if device == "cuda":
            hardware = f"{torch.cuda.get_device_name()} ({hardware})"
        words = [f"benchmarks/{Path(sys.argv[0]).name}", *sys.argv[1:]]
        outputs = {
            i + after
            for i, word in enumerate(words)
            if word in ("--json", "--plot")
            for after in (0, 1)
        }
        command = shlex.join(word for i, word in enumerate(words) if i not in outputs)
        return cls(
            hardware,
            f"add2 {add2.__version__}, torch {torch.__version__}",
            f"python {command}",
            limit,
        )

    @classmethod
    def read(cls, path: Path) -> "Results":
        data = json.loads(path.read_text())
        rows = [Row(**{**row, "goal": row["goal"] and Goal(**row["goal"])}) for row in data["rows"]]
        return cls(**{**data, "rows": rows})

    def write(self, path: Path) -> None:
        """A row a line, so that two runs can be compared with diff."""
        data: dict[str, Any] = asdict(self)
        for row in data["rows"]:
            row["microseconds"] = {name: round(t, 3) for name, t in row["microseconds"].items()}
            for figures in row["figures"].values():
                figures.update({name: round(x, 3) for name, x in figures.items()})
        rows = ",\n".join(json.dumps(row) for row in data.pop("rows"))
        path.write_text(f'{json.dumps(data)[:-1]}, "rows": [\n{rows}\n]}}\n')

    def heading(self) -> str:
        limit = f" The limit: {self.limit / 1e3:,.0f} GB/s." if self.limit else ""
        return f"{self.hardware}; {self.software}.{limit}"

    def table(self, rows: Sequence[Row]) -> str:
        """In Markdown, which also reads well in a terminal."""
        peers = list(dict.fromkeys(name for row in rows for name in row.microseconds))
        figures: dict[str, dict[str, float]] = {}  # Their keys are every row's contenders.
        for row in rows:
            for heading, values in row.figures.items():
                figures.setdefault(heading, {}).update(values)
        cells = [
            [
                rows[0].group,
                *(f"{peer} µs" for peer in peers),
                "speed-up",
                "over compile",
                "of the limit",
                *(f"{heading}: {' / '.join(names)}" for heading, names in figures.items()),
                "",
                "goal",
            ]
        ]
        for row in rows:
            times = [_format_time(row.microseconds.get(peer)) for peer in peers]
            share = f"{row.share(self.limit):.2f}" if row.nbytes else ""
            speedup = f"{row.speedup:.2f}x" if len(row.microseconds) > 1 else ""
            ratios = speedup, f"{row.over_compile:.2f}x" if row.over_compile else "", share
            more = [
                " / ".join(_format_figure(row.figures.get(heading, {}).get(x)) for x in names)
                for heading, names in figures.items()
            ]
            cells.append([row.case, *times, *ratios, *more, row.note, row.verdict(self.limit)])
        columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
        padded = []
        for column in columns:
            width, is_text = (
                max(map(len, column)),
                column is columns[0] or column[0] in ("", "goal"),
            )
            head, *body = (cell.ljust(width) if is_text else cell.rjust(width) for cell in column)
            padded.append([head, "-" * width if is_text else "-" * (width - 1) + ":", *body])
        return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))

    def tables(self, with_mean: bool = True) -> str:
        groups = dict.fromkeys(row.group for row in self.rows)
        parts = [self.table([row for row in self.rows if row.group == group]) for group in groups]
        ratios = [row.over_compile for row in self.rows if row.over_compile]
        if with_mean and len(ratios) > 2:
            mean = statistics.geometric_mean(ratios)
            parts.append(f"Over compile, the geometric mean is {mean:.2f}x.")
        return "\n\n".join(parts)

    def finish(self, json_path: Path | None, text: str | None = None) -> None:
        print(f"{self.heading()}\n\n{text or self.tables()}")
        if json_path:
            self.write(json_path)


def _format_time(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:,.{2 if microseconds < 10 else 1 if microseconds < 1000 else 0}f}"


def _format_figure(value: float | None) -> str:
    return f"{value:,}" if isinstance(value, int) else _format_time(value) or "-"


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=dict.fromkeys([default, "cpu"]), default=default)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser


def with_progress(items: Sequence[T], labels: Iterable[str]) -> Iterator[T]:
    """On standard error: one line that is rewritten on a terminal, a line an item elsewhere."""
    end = "\x1b[K\r" if sys.stderr.isatty() else "\n"
    for number, (item, label) in enumerate(zip(items, labels, strict=True), 1):
        print(f"[{number}/{len(items)}] {label}", end=end, file=sys.stderr, flush=True)
        yield item
    print(end=end, file=sys.stderr, flush=True)
