"""Complete jobs as users run them: in eager mode, with add2, and with torch.compile.

Inductor pads matrix products, which changes their results. To compare without that, set
TORCHINDUCTOR_SHAPE_PADDING=0.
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

FIRST_STEPS = 6  # Replay captures in the fifth step,
SETTLED_STEPS = 14  # or some steps later if it has to wait for kernels or try smaller regions.
STEPS_A_TURN = 3  # A step runs slower after another contender's, which users do not pay for.
GOAL = Goal(0.98, "torch", also=("fuse", "enable"))

LEGEND = f"""\
torch is eager mode, and enable is add2.enable() alone. fuse also fuses the model and the optimizer,
  and add2 is that with replay=True. compile is Inductor's "reduce-overhead" with torch's fused
  optimizer, which has other results.
µs: the median wall time of a step, from an idle device until it is idle again. The contenders take
  turns of {STEPS_A_TURN} steps.
host ms: the part of that time until the step returns. It includes waiting only where the step
  synchronizes (see syncs), or gets so far ahead that CUDA's launch queue is full.
GPU ms: the time in which one of a step's kernels or copies runs, profiled after all wall timing.
peak MB: allocated memory in a step. reserved MB: all that the allocator held in the first steps.
first s: the first {FIRST_STEPS} steps with empty caches, while other jobs warm up too. torch goes
  first, and so pays for loading CUDA's libraries, which the others would otherwise pay as well.
bits: the weights and outputs after all steps, against eager's from the same seeds. Where eager
  does not repeat itself, {FIRST_STEPS} steps with deterministic algorithms are compared."""


def compile_in_place(model: Any) -> Any:
    """torch.compile(model) would leave `generate` and `decode` in eager mode, without a word."""
    if not isinstance(model, nn.Module):
        return torch.compile(model, mode="reduce-overhead")
    inner: Any = model
    if hasattr(inner, "get_base_model"):  # peft's `generate` skips its own `forward`.
        inner = inner.get_base_model()
    method = "decode" if hasattr(inner, "decode") else "forward"
    setattr(inner, method, torch.compile(getattr(inner, method), mode="reduce-overhead"))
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
    "add2": Contender(fuse_with_replay, fused_by_add2, enables=True),
    "fuse": Contender(add2.fuse, fused_by_add2, enables=True, starts_cold=False),
    "enable": Contender(enables=True, starts_cold=False),
    "compile": Contender(compile_in_place, fused_by_torch, exact=False),
}


class Copy:
    """A contender's own model and optimizer. Step n has the same seed in every copy."""

    def __init__(self, job: Job, contender: Contender, device: str) -> None:
        self.contender, self.device = contender, device
        self.outputs: list[Tensor] = []
        self.host_times: list[float] = []
        self.turn_host_times: list[float] = []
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

    def steps(self, count: int) -> list[float]:
        """Takes consecutive steps, and returns their wall times in microseconds."""
        return switched(
            self.contender.enables, self.device, lambda: [self._step() for _ in range(count)]
        )

    def advance_to(self, steps: int) -> float:
        return sum(self.steps(steps - len(self.host_times)))

    def take_turn(self) -> float:
        wall_times = self.steps(STEPS_A_TURN)
        self.turn_host_times.append(statistics.median(self.host_times[-STEPS_A_TURN:]))
        return statistics.median(wall_times)

    def _step(self) -> float:
        torch.manual_seed(1 + len(self.host_times))
        with self._counting_memory():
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
        self.reserved_megabytes: dict[str, float] = {}
        self.copies: dict[str, Copy] = {}
        self.first_seconds: dict[str, float] = {}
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
        if JOBS[self.name].group == CHANGING_SHAPES:
            # cuDNN plans for each new shape. Whichever copy came first would pay that for all.
            self._copy("torch").advance_to(SETTLED_STEPS + (self.rounds + 2) * STEPS_A_TURN)
        for name in self.contenders.copy():
            self._release_memory()
            try:
                self.copies[name] = self._after_first_steps(name)
            except Exception:
                if CONTENDERS[name].exact:
                    raise
                # Inductor cannot run every job: it has no double backward, for one.
                print(self.name, traceback.format_exc(limit=-2), file=sys.stderr)
                self.notes.append(f"{name} failed")
                self.contenders.remove(name)
        self._release_memory()

    def _after_first_steps(self, name: str) -> Copy:
        reserved = torch.cuda.memory_reserved()
        copy = self._copy(name)
        microseconds = copy.advance_to(FIRST_STEPS)
        if copy.contender.starts_cold:
            self.first_seconds[name] = microseconds / 1e6
            self.reserved_megabytes[name] = round((copy.peak_reserved_bytes - reserved) / 2**20)
        if name != "add2":  # Replay decides by the clock, so it settles while the other jobs wait.
            copy.advance_to(SETTLED_STEPS)
        return copy

    def time_steps(self) -> Row:
        for copy in self.copies.values():
            copy.advance_to(SETTLED_STEPS + 1)  # This also fills the allocator's cache.
        counters.reset()
        times = race({name: copy.take_turn for name, copy in self.copies.items()}, self.rounds)
        in_order = {"add2": times["add2"], "torch": times["torch"]} | times
        self.row = Row(JOBS[self.name].group, self.name, in_order, goal=GOAL, note="bits unchecked")
        figures = self.row.figures
        others = [name for name in times if name not in ("add2", "torch")]
        figures["speed-up"] = {name: times["torch"] / times[name] for name in others}
        figures["replayed %"] = {"add2": round(100 * (counters.summary()[0] or 0))}
        figures["first s"] = self.first_seconds
        self._record("host ms", lambda x: statistics.median(x.turn_host_times[1:]) / 1e3)
        if self.device == "cuda":
            self._record("peak MB", lambda copy: round(copy.peak_bytes / 2**20))
            figures["reserved MB"] = self.reserved_megabytes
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
            self._record("GPU ms", lambda copy: kernel_time(partial(copy.steps, 1)) / 1e3)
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
        if self.device == "cuda":
            expected, step = [x.clone() for x in expected], self.copies["torch"].workload.step
            self.row.figures["syncs"] = {"torch": count_synchronizations(step)}
            del step
        self.copies.clear()
        if not differing:
            return "bits equal"
        if same_bits(self._rerun("torch", steps), expected):
            return f"BITS DIFFER: {', '.join(differing)}"

        with deterministic_algorithms():
            try:
                expected = self._rerun("torch", FIRST_STEPS)
            except RuntimeError as error:
                if "deterministic" not in str(error):
                    raise
                return "eager varies"  # One of its operators has no deterministic algorithm.
            differing = [x for x in rivals if not same_bits(self._rerun(x, FIRST_STEPS), expected)]
            if not differing:
                return "bits equal when deterministic"
            if same_bits(self._rerun("torch", FIRST_STEPS), expected):
                return f"BITS DIFFER when deterministic: {', '.join(differing)}"
        return "eager varies"

    def _rerun(self, contender: str, steps: int) -> list[Tensor]:
        self._release_memory()
        copy = self._copy(contender)
        copy.advance_to(steps)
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


def judge(rows: Sequence[Row]) -> Iterator[str]:
    """The goals that are set for the training steps, against torch.compile and eager mode."""
    rows = [x for x in rows if x.group == TRAINING_STEPS and "compile" in x.microseconds]
    if not rows or any("GPU ms" not in row.figures for row in rows):
        return

    def ratios(heading: str, name: str, peer: str) -> list[float]:
        return [row.figures[heading][name] / row.figures[heading][peer] for row in rows]

    speeds = [row.microseconds["compile"] / row.ours for row in rows]
    on_gpu = ratios("GPU ms", "compile", "fuse")
    waits = [row.ours / 1e3 / row.figures["GPU ms"]["add2"] for row in rows]
    least = {
        "Speed over compile's, geometric mean": (statistics.geometric_mean(speeds), 1),
        "Speed on the GPU over compile's, geometric mean": (statistics.geometric_mean(on_gpu), 1),
        "The least of those": (min(on_gpu), 0.9),
    }
    most = {
        "Wall time over GPU time, at most": (max(waits), 1.15),
        "First steps over compile's, at most": (max(ratios("first s", "add2", "compile")), 0.2),
        "Reserved memory over eager's, at most": (
            max(ratios("reserved MB", "add2", "torch")),
            1.25,
        ),
    }
    for title, (value, goal) in (least | most).items():
        is_met = value >= goal if title in least else value <= goal
        yield f"{title}: {value:.2f}. The goal of {goal} is {'met' if is_met else 'MISSED'}."


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, default=list(JOBS), metavar="NAME",
        help=f"any of {', '.join(JOBS)}",
    )  # fmt: skip
    parser.add_argument(
        "--compile", nargs="*", choices=JOBS, metavar="NAME",
        help="time torch.compile on these, or on all",
    )  # fmt: skip
    parser.add_argument("--rounds", type=int, default=5, help="how many turns to time of each")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    names = []
    for name in dict.fromkeys(options.jobs):
        if missing := JOBS[name].missing():
            print(f"skipping {name}: it needs {' and '.join(missing)}", file=sys.stderr)
        else:
            names.append(name)

    has_gpu = options.device == "cuda"
    gigabytes = torch.cuda.get_device_properties(0).total_memory / 2**30 if has_gpu else 128
    compiled = () if options.compile is None else options.compile or JOBS
    batches = []
    for compiles in (True, False):
        chosen = [name for name in names if (name in compiled) == compiles]
        contenders = [name for name in CONTENDERS if compiles or name != "compile"]
        # Each contender keeps its weights, and those that replay keep their activations too.
        for batch in share_out(chosen, gigabytes * (0.42 if compiles else 0.5)):
            batches.append([Trial(x, options.device, contenders, options.rounds) for x in batch])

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
    means, verdicts = ("\n".join(lines(results.rows)) for lines in (summarize, judge))
    parts = results.tables(with_mean=False), means, verdicts, LEGEND
    results.finish(options.json, "\n\n".join(filter(None, parts)))
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
