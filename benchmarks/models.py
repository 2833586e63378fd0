"""Stock models in eager mode, under enable(), under fuse as well, and beside torch.compile."""

import importlib.util
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import add2
from processes import side_by_side
from results import Goal, Results, Row, argument_parser
from timing import peak_megabytes, race, wall_clock
from zoo import MODELS, Inputs, first_output, twin_of

Step = Callable[[], list[Tensor]]
T = TypeVar("T")


@torch.no_grad()
def infer(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    return [first_output(model(**inputs))]


def switched(on: bool, device: str, work: Callable[[], T]) -> T:
    """Flipping the switch leaves the host's caches cold, so both sides start with it."""
    with add2.enabled(device):
        if on:
            return work()
    return work()


@dataclass(frozen=True)
class Job:
    name: str
    device: str
    batch: int | None
    seconds: float
    compiles: bool

    def steps(self) -> dict[str, Step]:
        entry = MODELS[self.name]
        dtype = torch.bfloat16 if self.device == "cuda" else torch.float32
        with torch.device(self.device):
            model = entry.create().to(dtype).eval()
            inputs = entry.batch_of(self.batch or entry.batch, dtype)
        forms: dict[str, Any] = {
            "add2": add2.fuse(twin_of(model)),
            "torch": model,
            "enable": model,
        }
        forms |= {"compile": torch.compile(model)} if self.compiles else {}
        return {name: partial(infer, form, inputs) for name, form in forms.items()}

    def run(self, name: str, work: Callable[[], Any]) -> Any:
        return switched(name in ("add2", "enable"), self.device, work)

    def check(self, steps: dict[str, Step]) -> None:
        expected = steps["torch"]()
        for name in ("enable", "add2", "add2"):
            if not all(map(torch.equal, self.run(name, steps[name]), expected)):
                raise RuntimeError(f"{self.name}: an output changed under {name}")

    def warm_up(self) -> Callable[[], Row]:
        steps, notes = self.steps(), []
        if self.compiles:
            expected, start = steps["torch"]()[0], time.perf_counter()
            changed = (steps["compile"]()[0] != expected).float().mean().item()
            notes.append(f"compile: {time.perf_counter() - start:.0f} s, {changed:.0%} differ")
            del expected
        self.check(steps)
        for name, step in steps.items():
            self.run(name, step)
        if self.device == "cuda":
            peaks = (self.run(x, partial(peak_megabytes, steps[x])) for x in ("add2", "torch"))
            notes.insert(0, "{:,} MB against {:,}".format(*peaks))
            torch.cuda.empty_cache()
        return partial(self.measure, steps, "; ".join(notes))

    def measure(self, steps: dict[str, Step], note: str) -> Row:
        clocks = {
            name: partial(self.run, name, wall_clock(step, 2, self.device))
            for name, step in steps.items()
        }
        times = race(clocks, max(3, int(self.seconds * 1e6 / (12 * clocks["torch"]()))))
        if self.device == "cuda":
            torch.cuda.empty_cache()
        goal = Goal(0.9, "compile") if self.compiles else Goal(1, "enable")
        batch = self.batch or MODELS[self.name].batch
        return Row("inference", f"{self.name}, batch {batch}", times, goal=goal, note=note)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument(
        "--compile", nargs="*", choices=MODELS, metavar="NAME",
        help="time torch.compile on these, or on all",
    )  # fmt: skip
    parser.add_argument("--batches", nargs="+", type=int, help="in place of each model's own")
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend timing each row")
    parser.add_argument("--together", type=int, default=4, help="how many models to hold at once")
    options = parser.parse_args()

    names = [name for name in options.models if importlib.util.find_spec(MODELS[name].library)]
    for name in sorted(set(options.models) - set(names)):
        print(f"skipping {name}: {MODELS[name].library} is not installed", file=sys.stderr)
    compiled = () if options.compile is None else options.compile or MODELS
    batches = options.batches or [None if options.device == "cuda" else 1]
    jobs = [
        Job(x, options.device, n, options.seconds, x in compiled) for x in names for n in batches
    ]

    results = Results.start(options.device)
    for row in filter(None, side_by_side(jobs, options.together)):
        results.rows.append(row)
        if options.json:  # A whole run takes minutes, and may be interrupted.
            results.write(options.json)
    results.finish(options.json)
    if len(results.rows) < len(jobs):
        raise SystemExit("some models failed")


if __name__ == "__main__":
    main()
