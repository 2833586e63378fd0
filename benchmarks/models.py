"""Stock models with add2.enable() on and off, and beside torch.compile."""

import importlib.util
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import add2
from results import Goal, Results, Row, argument_parser, with_progress
from timing import Clock, race, synchronize, wall_clock
from zoo import MODELS, Inputs, first_output

Step = Callable[[], list[Tensor]]


@torch.no_grad()
def infer(model: Callable[..., object], inputs: Inputs) -> list[Tensor]:
    return [first_output(model(**inputs))]


def train(model: nn.Module, inputs: Inputs, grad: Tensor) -> list[Tensor]:
    output = first_output(model(**inputs))
    gradients = torch.autograd.grad(output, list(model.parameters()), grad, allow_unused=True)
    return [output, *(x for x in gradients if x is not None)]


def check(step: Step, device: str) -> None:
    torch.use_deterministic_algorithms(True)
    expected = step()
    with add2.enabled(device):
        actual = step()
    torch.use_deterministic_algorithms(False)
    if not all(map(torch.equal, actual, expected)):
        raise SystemExit("an output or a gradient changed under add2.enable()")


def after_switching(clock: Clock, device: str, on: bool) -> float:
    """Flipping the switch leaves the host's caches cold, so both sides start with it."""
    with add2.enabled(device):
        if on:
            return clock()
    return clock()


def measure(
    step: Step, device: str, seconds: float, compiled: Step | None
) -> tuple[dict[str, float], str]:
    """Also returns what there is to say of torch.compile."""
    check(step, device)
    clock = wall_clock(step, 3, device)
    clocks: dict[str, Clock] = {
        name: partial(after_switching, clock, device, name == "on") for name in ("on", "off")
    }
    note = ""
    if compiled:
        start = time.perf_counter()
        (output,) = compiled()
        synchronize(device)
        note = f"first call {time.perf_counter() - start:.0f} s, "
        note += f"{(output != step()[0]).float().mean():.0%} of outputs differ"
        clocks["compile"] = wall_clock(compiled, 3, device)
    return race(clocks, max(3, int(seconds * 1e6 / (8 * clock())))), note


def rows_of(
    name: str, device: str, batches: list[int] | None, seconds: float, compiles: bool
) -> list[Row]:
    entry, gpu, rows = MODELS[name], device == "cuda", []
    dtype = torch.bfloat16 if gpu else torch.float32
    with torch.device(device):
        model = entry.create().to(dtype).eval()
    for batch in batches or (dict.fromkeys([entry.batch, 1]) if gpu else [1]):
        with torch.device(device):
            inputs = entry.batch_of(batch, dtype)
        is_full, case = batch == entry.batch, f"{name}, batch {batch}"
        compiled = partial(infer, torch.compile(model), inputs) if compiles and is_full else None
        times, note = measure(partial(infer, model, inputs), device, seconds, compiled)
        goal = Goal(entry.goal if is_full else 0.99, "off") if gpu else None
        rows.append(
            Row("inference" if is_full else "small batches", case, times, goal=goal, note=note)
        )
        if entry.training_goal and is_full:
            step = partial(train, model, inputs, torch.randn_like(infer(model, inputs)[0]))
            times, _ = measure(step, device, seconds, None)
            rows.append(
                Row("forward and backward", case, times, goal=Goal(entry.training_goal, "off"))
            )
    return rows


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument(
        "--compile",
        nargs="*",
        choices=MODELS,
        metavar="NAME",
        help="time torch.compile on these, or on all",
    )
    parser.add_argument("--batches", nargs="+", type=int, help="each model's own, and 1")
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend timing each row")
    options = parser.parse_args()

    names = [name for name in options.models if importlib.util.find_spec(MODELS[name].library)]
    for name in sorted(set(options.models) - set(names)):
        print(f"skipping {name}: {MODELS[name].library} is not installed", file=sys.stderr)
    torch.compiler.config.force_disable_caches = True  # Earlier runs would shorten a first call.
    results = Results.start(options.device)
    for name in with_progress(names, names):
        compiles = options.compile is not None and name in (options.compile or MODELS)
        results.rows += rows_of(name, options.device, options.batches, options.seconds, compiles)
        if options.json:  # A whole run takes minutes, and may be interrupted.
            results.write(options.json)
    results.finish(options.json)


if __name__ == "__main__":
    main()
