"""What fuse(model) costs where it has least to gain: at its first call, at new lengths, at batch 1.

The model is a whole Qwen3-0.6B, of 28 layers.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import add2
from models import switched
from results import Goal, Results, Row, argument_parser, with_progress
from timing import Work, device_clock, first_use, peak_megabytes, race, wall_clock
from zoo import twin_of, whole_language_model

FIRST_CALL = """
sys.path.insert(0, {folder!r})
import zoo
torch.set_grad_enabled(False)
model = zoo.whole_language_model("Qwen3-0.6B", device)
ids = torch.ones(4, 512, device=device).long()
model(ids).logits.sum().item()
add2.enable(device)
start()
add2.fuse(model)(ids)
"""


def _pair(case: str, times: dict[str, float], goal: float | None = None) -> Row:
    """Of two ways through add2, of which the first should be no slower."""
    named = dict(zip(("this", "that"), times.values(), strict=True))
    return Row("against add2 itself", case, named, goal=Goal(goal, "that") if goal else None)


class Bench:
    def __init__(self, device: str) -> None:
        self.device, self.eager = device, whole_language_model("Qwen3-0.6B", device)
        self.fused = add2.fuse(twin_of(self.eager))

    def ids(self, batch: int, length: int) -> Tensor:
        return torch.randint(5, 9999, (batch, length), device=self.device)

    def race(self, works: dict[str, Work], calls: int, rounds: int) -> dict[str, float]:
        """All but torch run under enable()."""
        clocks = {
            name: partial(switched, name != "torch", self.device, wall_clock(x, calls, self.device))
            for name, x in works.items()
        }
        return race(clocks, rounds)

    def memory(self, trains: bool) -> Row:
        ids = self.ids(8, 1024)

        @torch.set_grad_enabled(trains)
        def step(model: Any) -> None:
            if trains:
                model(ids, labels=ids, use_cache=False).loss.backward()
                model.zero_grad()
            else:
                model(ids, use_cache=False, logits_to_keep=1)

        works: dict[str, Work] = {
            "add2": partial(step, self.fused),
            "torch": partial(step, self.eager),
        }
        times = self.race(works, 1, 3)
        peaks = (
            switched(x == "add2", self.device, partial(peak_megabytes, works[x])) for x in works
        )
        case = "a training step" if trains else "a forward pass"
        note = "{:,} MB against {:,}".format(*peaks)
        return Row("against eager", f"{case} of 8 x 1024 tokens", times, note=note)

    @torch.no_grad()
    def through_dynamo(self) -> Row:
        forms = {"backend": torch.compile(self.eager, backend="add2"), "fuse": self.fused}
        ids, options = self.ids(8, 1024), {"use_cache": False, "logits_to_keep": 1}
        works: dict[str, Work] = {name: partial(x, ids, **options) for name, x in forms.items()}
        return _pair("the back end without replay, against fuse", self.race(works, 1, 3), 1)

    @torch.no_grad()
    def new_lengths(self) -> Row:
        """Each length is new once, and then seen. cuDNN's attention plans a new one too."""
        lengths = iter(range(1001, 2000))
        fresh: list[float] = []
        seen: list[float] = []
        for _ in range(12):
            ids = self.ids(8, next(lengths))
            self.eager(ids, use_cache=False, logits_to_keep=1)
            for times in (fresh, seen):
                with add2.enabled(self.device):
                    torch.accelerator.synchronize()
                    start = time.perf_counter()
                    self.fused(ids, use_cache=False, logits_to_keep=1)
                    torch.accelerator.synchronize()
                times.append((time.perf_counter() - start) * 1e6)
        means = {"new": sum(fresh) / len(fresh), "seen": sum(seen) / len(seen)}
        return _pair("new lengths, against seen ones", means, 0.85)

    def growing_cache(self) -> Row:
        tokens = 8

        def generate(model: Any, lengths: Iterator[int]) -> None:
            ids = self.ids(1, next(lengths))
            model.generate(ids, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)

        lengths = itertools.count(20, tokens + 1)  # No call meets a length of another's.
        works: dict[str, Work] = {
            "add2": partial(generate, self.fused, lengths),
            "torch": partial(generate, self.eager, lengths),
        }
        times = {name: x / tokens for name, x in self.race(works, 1, 3).items()}
        return Row(
            "against eager", "a token of generate, at new lengths", times, goal=Goal(0.95, "torch")
        )

    @torch.no_grad()
    def short_forward(self) -> Row:
        ids = self.ids(1, 16)
        if not all(torch.equal(self.fused(ids).logits, self.eager(ids).logits) for _ in range(2)):
            raise SystemExit("add2.fuse changed the logits")
        works: dict[str, Work] = {
            "add2": partial(self.fused, ids),
            "torch": partial(self.eager, ids),
        }
        return Row(
            "against eager",
            "a forward pass of 16 tokens",
            self.race(works, 2, 7),
            goal=Goal(1, "torch"),
        )


def first_call() -> Row:
    script = FIRST_CALL.format(folder=str(Path(__file__).parent))
    empty, filled = first_use(script, "cuda").values()
    note, goal = f"{filled / 1e6:.1f} s from a filled one", Goal(2, "seconds")
    return Row("first call", "from an empty cache", {"add2": empty}, goal=goal, note=note)


def two_layouts(device: str) -> Row:
    def function(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        total = a.mT + b
        return total, total.contiguous()

    a, b = (torch.randn(x, device=device).bfloat16() for x in ((32, 768, 1500), (1500, 768)))
    with add2.enabled(device):
        forms: dict[str, Any] = {"add2": add2.fuse(function), "enable": function}
        times = race({name: device_clock(partial(f, a, b), 3) for name, f in forms.items()}, 9)
    return _pair("a sum and its contiguous copy, against enable() alone", times, 0.99)


def long_loop(device: str) -> Row:
    @add2.fuse
    def loop(h: Tensor, steps: int) -> Tensor:
        for _ in range(steps):
            h = ((h + 1) * h).flip(0)
        return h

    def per_step(steps: int) -> float:
        start = time.perf_counter()
        loop(torch.zeros(8, device=device, requires_grad=True), steps).sum().backward()
        return (time.perf_counter() - start) * 1e6 / steps

    per_step(10)
    times = {"of 30,000": per_step(30_000), "of 1,000": per_step(1000)}
    return _pair("a step in a loop of 30,000 with gradients, against one of 1,000", times)


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    if options.device != "cuda":
        raise SystemExit("this benchmark needs a GPU")
    results, bench = Results.start("cuda"), Bench("cuda")
    makers: dict[str, Callable[[], Row]] = {
        "inference": partial(bench.memory, trains=False),
        "training": partial(bench.memory, trains=True),
        "lengths": bench.new_lengths,
        "generate": bench.growing_cache,
        "batch 1": bench.short_forward,
        "layouts": partial(two_layouts, "cuda"),
        "a loop": partial(long_loop, "cuda"),
        "first call": first_call,
        "back end": bench.through_dynamo,
    }
    for make in with_progress(list(makers.values()), makers):
        results.rows.append(make())
        if options.json:
            results.write(options.json)
    results.finish(options.json)


if __name__ == "__main__":
    main()
