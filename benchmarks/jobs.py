"""Complete jobs as users run them: in eager mode, under enable(), and under fuse as well.

With --replay, fuse(model, replay=True) takes the place of those two. Inductor pads matrix products,
which changes their results; TORCHINDUCTOR_SHAPE_PADDING=0 compares with it without that.

On the CPU the jobs are tiny, which tests this script and says nothing about speed.
"""

import contextlib
import gc
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import add2
from add2._replay import counters
from models import switched
from processes import Stage, in_stages
from results import Goal, Results, Row, argument_parser
from timing import count_synchronizations, kernel_time, race, synchronize
from workloads import (
    CHANGING_SHAPES,
    JOBS,
    TRAINING_STEPS,
    Fuse,
    Job,
    MakeOptimizer,
    stock_optimizer,
)

FIRST_STEPS = 3
REPLAY_FIRST_STEPS = 6  # Replay captures in the fifth step,
REPLAY_SETTLED_STEPS = 12  # or a few steps later where it falls back on smaller regions.
GOAL = Goal(0.98, "torch", also="enable")
REPLAY_GOAL = Goal(0.98, "torch")

LEGEND = f"""\
torch is eager mode, enable is add2.enable() alone, and add2 is enable() with the model and the
  optimizer fused.
µs: the median wall time of a step, from an idle device until it is idle again.
host ms: the part of that time until the step returns. The GPU starts with an empty queue, so this
  is the cost of enqueueing the step. It includes waiting only where the step synchronizes (see
  syncs), or gets so far ahead that CUDA's launch queue is full.
GPU ms: the sum of one step's kernels and copies, profiled after all wall timing.
peak MB: allocated memory in a step, with the weights and the optimizer's state.
first s: the first {FIRST_STEPS} steps with empty caches, while other jobs warm up too. torch goes
  first, and so pays for loading CUDA's libraries, which the others would otherwise pay as well.
bits: the weights and outputs after all those steps, against eager's from the same seeds. Where
  eager does not repeat itself, {FIRST_STEPS} steps with deterministic algorithms are compared."""

REPLAY_LEGEND = f"""\
replay is enable() with fuse(model, replay=True) and the optimizer fused, and reduce-overhead is
  Inductor in that mode with torch's fused optimizer. There are {REPLAY_FIRST_STEPS} first steps.
reserved MB: the most memory that the allocator held during the first steps.
wall/GPU: wall time over GPU time. replayed %: of the calls of regions in the timed steps."""


def compile_in_place(model: Any, mode: str | None = None) -> Any:
    """torch.compile(model) would leave `generate` and `decode` in eager mode, without a word."""
    if not isinstance(model, nn.Module):
        return torch.compile(model, mode=mode)
    inner: Any = model
    if hasattr(inner, "get_base_model"):  # peft's `generate` skips its own `forward`.
        inner = inner.get_base_model()
    method = "decode" if hasattr(inner, "decode") else "forward"
    setattr(inner, method, torch.compile(getattr(inner, method), mode=mode))
    return model


def fused_by_add2(kind: MakeOptimizer, *args: Any, **options: Any) -> torch.optim.Optimizer:
    return add2.fuse(kind(*args, **options))


def fused_by_torch(kind: MakeOptimizer, *args: Any, **options: Any) -> torch.optim.Optimizer:
    return kind(*args, **options, fused=True)


def fuse_with_replay(model: Any) -> Any:
    return add2.fuse(model, replay=True) if isinstance(model, nn.Module) else add2.fuse(model)


@dataclass(frozen=True)
class Contender:
    fuse: Fuse = lambda model: model
    optimizer: MakeOptimizer = stock_optimizer
    enables: bool = False
    exact: bool = True  # Whether it promises eager's bits.
    starts_cold: bool = True  # Whether no contender before it has compiled its kernels.


# They warm up in this order.
CONTENDERS = {
    "torch": Contender(),
    "add2": Contender(add2.fuse, fused_by_add2, enables=True),
    "enable": Contender(enables=True, starts_cold=False),
    "compile": Contender(compile_in_place, exact=False),
    "replay": Contender(fuse_with_replay, fused_by_add2, enables=True),
    "reduce-overhead": Contender(
        partial(compile_in_place, mode="reduce-overhead"), fused_by_torch, exact=False
    ),
}


class Copy:
    """A contender's own model and optimizer. Step n has the same seed in every copy."""

    def __init__(self, job: Job, contender: Contender, device: str) -> None:
        self.contender, self.device = contender, device
        self.outputs: list[Tensor] = []
        self.host_times: list[float] = []
        self.held_bytes = self.peak_bytes = self.peak_reserved_bytes = 0
        with self._counting_memory():
            self.workload = job.create(device, contender.fuse, contender.optimizer)

    @contextlib.contextmanager
    def _counting_memory(self) -> Iterator[None]:
        """The copies share an allocator, so each is charged for what changes while it runs."""
        if self.device != "cuda":
            yield
            return
        others = torch.cuda.memory_allocated() - self.held_bytes
        torch.cuda.reset_peak_memory_stats()
        yield
        self.held_bytes = torch.cuda.memory_allocated() - others
        self.peak_bytes = torch.cuda.max_memory_allocated() - others
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, torch.cuda.max_memory_reserved())

    def step(self) -> float:
        """Takes a step, and returns its wall time in microseconds."""
        torch.manual_seed(1 + len(self.host_times))
        with self._counting_memory():
            return switched(self.contender.enables, self.device, self._timed_step)

    def _timed_step(self) -> float:
        self.outputs = []
        synchronize(self.device)
        start = time.perf_counter()
        self.outputs = self.workload.step()
        returned = time.perf_counter()
        synchronize(self.device)
        end = time.perf_counter()
        self.host_times.append((returned - start) * 1e6)
        return (end - start) * 1e6

    def tensors(self) -> list[Tensor]:
        return [*self.outputs, *self.workload.state()]


def same_bits(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    """Unlike torch.equal, this tells 0 from -0, and finds a NaN equal to itself."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return len(these) == len(those) and all(
        a.dtype == b.dtype and torch.equal(*(x.view(integers[x.itemsize]) for x in (a, b)))
        for a, b in zip(these, those, strict=True)
    )


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    # With warn_only, attention would keep its nondeterministic backward pass.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Trial:
    """The measurement of one job. Its public methods are the `STAGES`, which fill in its row."""

    def __init__(self, name: str, device: str, contenders: Sequence[str], rounds: int) -> None:
        self.name, self.device, self.rounds = name, device, rounds
        self.contenders = list(contenders)
        self.replays = "replay" in contenders
        self.first_steps = REPLAY_FIRST_STEPS if self.replays else FIRST_STEPS
        self.reserved_megabytes: dict[str, float] = {}
        self.copies: dict[str, Copy] = {}
        self.first_seconds: dict[str, float] = {}
        self.syncs: dict[str, float] = {}
        self.notes: list[str] = []

    def __repr__(self) -> str:
        return self.name

    def _copy(self, contender: str) -> Copy:
        gc.collect()  # Or this copy could be credited with memory that an earlier one frees.
        return Copy(JOBS[self.name], CONTENDERS[contender], self.device)

    def _release_memory(self) -> None:
        gc.collect()
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def import_libraries(self) -> None:
        """Libraries import their parts on demand, and building the tiny job demands them."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # Every job is doing this at once.
        JOBS[self.name].create("cpu")
        torch.set_num_threads(threads)
        gc.collect()
        gc.freeze()  # Each later collection would spend a long time walking those libraries.

    def warm_up(self) -> None:
        """Kernels are compiled on one spare copy at a time, so that more jobs fit on the GPU."""
        for name in self.contenders.copy():
            try:
                self._take_first_steps(name)
            except Exception:
                if CONTENDERS[name].exact:
                    raise
                # Inductor cannot run every job: it has no double backward, for one.
                print(self.name, traceback.format_exc(limit=-2), file=sys.stderr)
                self.notes.append(f"{name} failed")
                self.contenders.remove(name)
            self._release_memory()
        self.copies = {name: self.copies.get(name) or self._copy(name) for name in self.contenders}
        self._release_memory()

    def _take_first_steps(self, name: str) -> None:
        reserved = torch.cuda.memory_reserved()
        copy = self._copy(name)
        microseconds = sum(copy.step() for _ in range(self.first_steps))
        self.reserved_megabytes[name] = round((copy.peak_reserved_bytes - reserved) / 2**20)
        if copy.contender.starts_cold:
            self.first_seconds[name] = microseconds / 1e6
        if name == "torch" and JOBS[self.name].group == CHANGING_SHAPES:
            # cuDNN plans for each new shape. Whichever copy came first would pay that for all.
            for _ in range(REPLAY_SETTLED_STEPS + self.rounds):
                copy.step()
        if name == "torch" and self.device == "cuda":
            self.syncs[name] = count_synchronizations(copy.workload.step)
        if name == "replay" or not copy.contender.exact:
            self.copies[name] = copy  # A new copy would be traced all over again.

    def _settle_replay(self) -> None:
        for name in ("replay", "torch"):
            while len(self.copies[name].host_times) < REPLAY_SETTLED_STEPS:
                self.copies[name].step()
        counters.reset()

    def time_steps(self) -> Row:
        if self.replays:
            self._settle_replay()
        for copy in self.copies.values():
            copy.step()  # The optimizer makes its state, and the allocator fills its cache.
        times = race({name: copy.step for name, copy in self.copies.items()}, self.rounds)
        ours, goal = ("replay", REPLAY_GOAL) if self.replays else ("add2", GOAL)
        in_order = {ours: times[ours], "torch": times["torch"]} | times
        self.row = Row(JOBS[self.name].group, self.name, in_order, goal=goal, note="bits unchecked")
        others = [name for name in times if name not in (ours, "torch")]
        self.row.figures["speed-up"] = {name: times["torch"] / times[name] for name in others}
        self._record("host ms", lambda x: statistics.median(x.host_times[-self.rounds :]) / 1e3)
        if self.device == "cuda":
            self.row.figures["syncs"] = self.syncs
            self._record("peak MB", lambda copy: round(copy.peak_bytes / 2**20))
        if self.replays and self.device == "cuda":
            self.row.figures["reserved MB"] = self.reserved_megabytes
            self.row.figures["replayed %"] = {"replay": round(100 * (counters.summary()[0] or 0))}
        self.row.figures["first s"] = self.first_seconds
        self._release_memory()
        return self.row

    def _record(self, heading: str, measure: Callable[[Copy], float]) -> None:
        self.row.figures[heading] = {name: measure(copy) for name, copy in self.copies.items()}

    def start_profiler(self) -> Row:
        """Its first use takes seconds, which the jobs can spend side by side."""
        if self.device == "cuda":
            kernel_time(partial(torch.ones, 1, device="cuda"))
        return self.row

    def profile(self) -> Row:
        if self.device == "cuda":
            self._record("GPU ms", lambda copy: kernel_time(copy.step) / 1e3)
            if self.replays:
                gpu, wall = self.row.figures["GPU ms"], self.row.microseconds
                self.row.figures["wall/GPU"] = {name: wall[name] / 1e3 / gpu[name] for name in gpu}
            self._release_memory()
        return self.row

    def check_bits(self) -> Row:
        self.row.note = "; ".join([self._compare(), *self.notes])
        return self.row

    def _compare(self) -> str:
        """The timed copies are compared, since in the first steps torch stands in for kernels."""
        steps, expected = len(self.copies["torch"].host_times), self.copies["torch"].tensors()
        if not all(x.numel() and x.isfinite().all() for x in self.copies["torch"].outputs):
            return "bits unchecked: eager's output is empty or not finite"
        rivals = [name for name in self.contenders if name != "torch" and CONTENDERS[name].exact]
        differing = [x for x in rivals if not same_bits(self.copies[x].tensors(), expected)]
        self.copies.clear()
        if not differing:
            return "bits equal"
        if same_bits(self._rerun("torch", steps), expected):
            return f"BITS DIFFER: {', '.join(differing)}"

        with deterministic_algorithms():
            try:
                expected = self._rerun("torch", self.first_steps)
            except RuntimeError as error:
                if "deterministic" not in str(error):
                    raise
                return "eager varies"  # One of its operators has no deterministic algorithm.
            differing = [
                x for x in rivals if not same_bits(self._rerun(x, self.first_steps), expected)
            ]
            if not differing:
                return "bits equal when deterministic"
            if same_bits(self._rerun("torch", self.first_steps), expected):
                return f"BITS DIFFER when deterministic: {', '.join(differing)}"
        return "eager varies"

    def _rerun(self, contender: str, steps: int) -> list[Tensor]:
        self._release_memory()
        copy = self._copy(contender)
        for _ in range(steps):
            copy.step()
        return copy.tensors()


STAGES = [
    Stage(Trial.warm_up),
    Stage(Trial.time_steps, alone=True),
    Stage(Trial.start_profiler),
    Stage(Trial.profile, alone=True),
    Stage(Trial.check_bits),
]


def share_out(names: Sequence[str], gigabytes: float) -> list[list[str]]:
    """Splits the jobs into few batches that each fit in that much memory, as evenly as it can."""

    def size(batch: Sequence[str]) -> float:
        return sum(JOBS[name].gigabytes for name in batch)

    for count in range(1, len(names)):
        batches: list[list[str]] = [[] for _ in range(count)]
        for name in sorted(names, key=lambda name: -JOBS[name].gigabytes):
            min(batches, key=size).append(name)
        if max(map(size, batches)) <= gigabytes:
            return batches
    return [[name] for name in names]


def summarize(rows: Sequence[Row]) -> Iterator[str]:
    for group in dict.fromkeys(row.group for row in rows):
        times = [row.microseconds for row in rows if row.group == group]
        means = [
            f"{name} {statistics.geometric_mean(x['torch'] / x[name] for x in times):.2f}x"
            for name in CONTENDERS
            if name != "torch" and all(name in x for x in times)
        ]
        yield f"The geometric mean of the {group}, over eager: {', '.join(means)}."


def judge_replay(rows: Sequence[Row]) -> Iterator[str]:
    """Replay's goals, which are set for the training steps."""
    rows = [row for row in rows if row.group == TRAINING_STEPS]

    def verdict(is_met: bool) -> str:
        return "met" if is_met else "MISSED"

    if rows and all("reduce-overhead" in row.microseconds for row in rows):
        times = [row.microseconds for row in rows]
        mean = statistics.geometric_mean(x["reduce-overhead"] / x["replay"] for x in times)
        yield f"Replay over reduce-overhead, geometric mean: {mean:.2f}x; {verdict(mean > 1)}."
    limits = (
        ("wall/GPU", None, 1.15),
        ("first s", "reduce-overhead", 0.2),
        ("reserved MB", "torch", 1.25),
    )
    for heading, peer, limit in limits:
        figures = {row.case: row.figures.get(heading, {}) for row in rows}
        ratios = {
            case: x["replay"] / (x[peer] if peer else 1)
            for case, x in figures.items()
            if (peer or "replay") in x
        }
        if ratios:
            worst = max(ratios, key=ratios.__getitem__)
            title = f"{heading} over {peer}'s" if peer else heading
            yield (
                f"Replay's {title} is at most {ratios[worst]:.2f}, in {worst}; "
                f"{limit} is {verdict(ratios[worst] <= limit)}."
            )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, default=list(JOBS), metavar="NAME",
        help=f"any of {', '.join(JOBS)}",
    )  # fmt: skip
    parser.add_argument("--compile", action="store_true", help="time torch.compile as well")
    parser.add_argument(
        "--replay", action="store_true",
        help='time fuse(model, replay=True), and with --compile the mode "reduce-overhead"',
    )  # fmt: skip
    parser.add_argument("--rounds", type=int, default=5, help="how many steps to time of each")
    parser.add_argument("--gigabytes", type=float, help="how much of the GPU to fill with jobs")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    names = []
    for name in dict.fromkeys(options.jobs):
        if missing := JOBS[name].missing():
            print(f"skipping {name}: it needs {' and '.join(missing)}", file=sys.stderr)
        else:
            names.append(name)

    gigabytes = options.gigabytes or 64
    if options.device == "cuda" and not options.gigabytes:
        # The jobs' sizes are estimates, and leave out the copy that Inductor keeps.
        share = 0.55 if options.compile else 0.8
        gigabytes = share * torch.cuda.get_device_properties(0).total_memory / 2**30
    if options.replay:
        contenders = ["torch", "replay", *["reduce-overhead"] * options.compile]
    else:
        contenders = ["torch", "add2", "enable", *["compile"] * options.compile]
    batches = [
        [Trial(name, options.device, contenders, options.rounds) for name in batch]
        for batch in share_out(names, gigabytes)
    ]

    results, failed = Results.start(options.device), []
    for process in in_stages(batches, STAGES, first=Stage(Trial.import_libraries)):
        row = process.result
        if process.failed or "DIFFER" in row.note:
            failed.append(process.job.name)
        if row:
            results.rows.append(row)
            results.rows.sort(key=lambda row: list(JOBS).index(row.case))
            if options.json:  # The run may be interrupted.
                results.write(options.json)
    means = "\n".join(summarize(results.rows))
    parts = [results.tables(with_mean=False), means, LEGEND]
    if options.replay:
        parts[2:] = "\n".join(judge_replay(results.rows)), f"{LEGEND}\n{REPLAY_LEGEND}"
    results.finish(options.json, "\n\n".join(filter(None, parts)))
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
