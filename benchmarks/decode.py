"""Calls that wait for Python, in the mode "reduce-overhead" of add2's back end and of Inductor.

The language models are whole, and run transformers' `generate` with a static cache.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import add2
from models import infer
from processes import side_by_side
from results import Goal, Results, Row, argument_parser
from timing import race, wall_clock
from zoo import MODELS, whole_language_model

TOKENS = 64
BACKENDS = {"add2": "add2", "torch": None, "compile": "inductor"}
CASES = [("Qwen3-0.6B", 1), ("Qwen3-0.6B", 16), ("Llama-1B", 1), ("Llama-1B", 16)]
CASES += [("Whisper encoder", 1), ("Swin-T", 1)]


def generates(name: str) -> bool:
    return name in ("Qwen3-0.6B", "Llama-1B")


@dataclass(frozen=True)
class Measured:
    first_seconds: float
    microseconds: float
    digest: str


@dataclass(frozen=True)
class Job:
    name: str
    batch: int
    backend: str | None

    def generation(self) -> Callable[[], Tensor]:
        import transformers

        model = whole_language_model(self.name, "cuda")
        ids = torch.randint(5, 9999, (self.batch, 64), device="cuda")
        cache = transformers.StaticCache(model.config, 64 + TOKENS)
        options: dict[str, Any] = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        if self.backend:
            options["compile_config"] = transformers.CompileConfig(backend=self.backend)

        def generate() -> Tensor:
            cache.reset()
            made = model.generate(
                ids, past_key_values=cache, disable_compile=not self.backend, **options
            )
            return torch.stack(made.logits)

        return generate

    def forward(self) -> Callable[[], Tensor]:
        with torch.device("cuda"):
            model: Any = MODELS[self.name].create().bfloat16().eval()
            inputs = MODELS[self.name].batch_of(self.batch, torch.bfloat16)
        if self.backend:
            model = torch.compile(model, backend=self.backend, mode="reduce-overhead")
        return lambda: infer(model, inputs)[0]

    def warm_up(self) -> Callable[[], Measured]:
        work = self.generation() if generates(self.name) else self.forward()
        if self.backend == "add2":
            add2.enable()
        start = time.perf_counter()
        work().sum().item()
        first = time.perf_counter() - start
        digest = hashlib.sha256(work().float().cpu().numpy().tobytes()).hexdigest()
        return partial(self.measure, work, first, digest)

    def measure(self, work: Callable[[], Tensor], first: float, digest: str) -> Measured:
        if not generates(self.name):
            return Measured(first, race({"": wall_clock(work, 20, "cuda")}, 5)[""], digest)
        readings = []
        for _ in range(3 if self.backend else 1):
            start = time.perf_counter()
            work().sum().item()
            readings.append((time.perf_counter() - start) * 1e6 / TOKENS)
        return Measured(first, sorted(readings)[len(readings) // 2], digest)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--together", type=int, default=6, help="how many jobs to hold at once")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), metavar="INDEX")
    options = parser.parse_args()
    if options.device != "cuda":
        raise SystemExit("this benchmark needs a GPU")
    cases = [CASES[i] for i in options.cases]
    jobs = [Job(name, batch, backend) for name, batch in cases for backend in BACKENDS.values()]
    measured = dict(zip(jobs, side_by_side(jobs, options.together), strict=True))
    results = Results.start("cuda")
    for name, batch in cases:
        own = {column: measured[Job(name, batch, x)] for column, x in BACKENDS.items()}
        if None in own.values():
            continue
        if own["add2"].digest != own["torch"].digest:
            raise SystemExit(f"add2 changed the output of {name}")
        times = {column: x.microseconds for column, x in own.items()}
        firsts = (own[x].first_seconds for x in ("add2", "compile"))
        note = "first call {:.0f} s against {:.0f}".format(*firsts)
        group, goal = ("a token", 1) if generates(name) else ("a forward pass", 0.9)
        case = f"{name}, batch {batch}"
        results.rows.append(Row(group, case, times, goal=Goal(goal, "compile"), note=note))
    results.finish(options.json)


if __name__ == "__main__":
    main()
