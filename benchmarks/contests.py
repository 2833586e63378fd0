"""The kinds of measurement that compare.py makes. Each checks its results, then times them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, bfloat16, float32

import add2
import peers
from cases import Case, Maker
from results import Goal, Row
from timing import Clock, Work, device_clock, forward_and_backward, latency_clock, race, wall_clock


@dataclass(frozen=True)
class Setting:
    device: str
    peers: list[str]

    def contenders(self, operator: str, operands: tuple[Tensor, ...]) -> dict[str, Work]:
        found = {"naive": peers.naive(operator, operands)}
        found |= {name: peers.OPTIONAL[name](operator, operands) for name in self.peers}
        return {
            "add2": peers.ours(operator, operands),
            "torch": peers.eager(operator, operands),
            **{name: work for name, work in found.items() if work},
        }


Timed = tuple[dict[str, float], int]  # Microseconds by contender, and useful bytes.


@dataclass(frozen=True)
class Contest:
    group: str
    case: str
    goal: Goal | None
    measure: Callable[[Setting], Timed]

    def run(self, setting: Setting) -> Row:
        microseconds, nbytes = self.measure(setting)
        if setting.device == "cuda":
            torch.cuda.empty_cache()  # Each graph had a memory pool of its own.
        return Row(self.group, self.case, microseconds, nbytes, self.goal)


def _check_all(
    contenders: dict[str, Work], exact: bool = True, operands: peers.Operands = ()
) -> int:
    """Returns the size of the result."""
    expected = contenders["torch"]()
    results = expected if isinstance(expected, tuple) else (expected,)
    expected = tuple(x.clone() for x in results) if results is expected else results[0].clone()
    for name, work in contenders.items():
        peers.check(name, work(), expected, exact and name == "add2", operands)
    return sum(x.nbytes for x in results)


def throughput(case: Case, setting: Setting) -> Timed:
    operands = case.operands(Maker(setting.device))
    contenders = setting.contenders(case.operator, operands)
    nbytes = _check_all(contenders, "sigmoid" not in case.operator, operands)
    nbytes += sum(x.nbytes for x in operands)
    if setting.device == "cuda":
        return race({name: device_clock(work, 5) for name, work in contenders.items()}, 7), nbytes
    return race({name: wall_clock(work, 2, "cpu") for name, work in contenders.items()}, 15), nbytes


def call(
    n: int, allocating: bool, clock: Callable[[Work, int, str], Clock], setting: Setting
) -> Timed:
    a, b = (torch.randn(n, device=setting.device) for _ in range(2))
    contenders = setting.contenders("add", (a, b))
    if not allocating:
        outs = [torch.empty_like(a) for _ in range(3)]
        contenders = {
            "add2": partial(add2.add, a, b, out=outs[0]),
            "torch": partial(torch.add, a, b, out=outs[1]),
        }
        if naive := peers.naive("add", (a, b), outs[2]):
            contenders["naive"] = naive
    _check_all(contenders)
    calls = 20 if setting.device == "cpu" and n > 1 else 500
    return race(
        {name: clock(work, calls, setting.device) for name, work in contenders.items()}, 21
    ), 0


def between_kernels(megabytes: int, dtype: torch.dtype, setting: Setting) -> Timed:
    """neg, add, neg: what an add gains or loses by the state of the cache and by launch overlap."""
    a, b = (Maker("cuda")((megabytes << 20) // dtype.itemsize, dtype=dtype) for _ in range(2))
    contenders: dict[str, Work] = {
        "add2": lambda: -add2.add(-a, b),
        "torch": lambda: -torch.add(-a, b),
    }
    _check_all(contenders)
    return race({name: device_clock(work, 10) for name, work in contenders.items()}, 15), 0


def gated_add_training(setting: Setting) -> Timed:
    new, shape = Maker(setting.device), (8, 2048, 4096)
    leaves = [x.requires_grad_() for x in (new(*shape), new(8, 1, 4096), new(*shape))]
    functions, grad = {"add2": add2.gated_add, "torch": peers.EAGER["gated_add"]}, new(*shape)
    contenders: dict[str, Work] = {
        name: partial(forward_and_backward, function, leaves, grad)
        for name, function in functions.items()
    }
    _check_all(contenders)
    return race({name: device_clock(work, 3) for name, work in contenders.items()}, 7), 0


def gpt2_shapes() -> list[tuple[int, ...]]:
    layer = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
    return [(50257, 768), (1024, 768), *layer * 12, (768,), (768,)]


def lists(shapes: list[tuple[int, ...]], dtype: torch.dtype, lerp: bool, setting: Setting) -> Timed:
    """fp32 tensors updated from tensors of `dtype`, in wall time."""
    new = Maker(setting.device)
    mine, others = (
        [new.f32(*shape) for shape in shapes],
        [new(*shape, dtype=dtype) for shape in shapes],
    )
    theirs = [x.clone() for x in mine]
    contenders: dict[str, Work] = {
        "add2": partial(add2.foreach_add_, mine, others),
        "torch": partial(torch._foreach_add_, theirs, others),
    }
    if lerp:  # torch's raises on mixed dtypes, so its users cast first.
        contenders = {
            "add2": partial(add2.foreach_lerp_, mine, others, 0.01),
            "torch": lambda: torch._foreach_lerp_(theirs, [x.float() for x in others], 0.01),
        }
    for work in contenders.values():
        work()
    peers.check("add2", tuple(mine), tuple(theirs), exact=not lerp)
    nbytes = sum(2 * x.nbytes + other.nbytes for x, other in zip(mine, others, strict=True))
    times = race(
        {name: wall_clock(work, 10, setting.device) for name, work in contenders.items()}, 7
    )
    return times, nbytes if nbytes > 64 << 20 else 0


def call_contests(device: str) -> list[Contest]:
    rows = [("2^20 fp32", 2**20, wall_clock, Goal(1.4 if device == "cuda" else 0.95, "torch"))]
    if device == "cuda":
        rows.append(("2^20 fp32, synchronized", 2**20, latency_clock, Goal(1.15, "torch")))
    else:
        rows.append(("one element", 1, wall_clock, Goal(2, "torch")))
    return [
        Contest("one call", f"{name}, {form}", goal, partial(call, n, form == "allocating", clock))
        for name, n, clock, goal in rows
        for form in ("allocating", "out=")
    ]


def list_contests(device: str) -> list[Contest]:
    small: list[tuple[int, ...]] = [(1024,)] * 1000
    gpu = device == "cuda"
    rows = [
        ("1000 x 1024, fp32 += fp32", small, float32, False, Goal(1, "torch")),
        ("1000 x 1024, fp32 += bf16", small, bfloat16, False, Goal(15, "torch") if gpu else None),
    ]
    if gpu:
        rows += [
            ("GPT-2, fp32 += fp32", gpt2_shapes(), float32, False, Goal(0.88)),
            ("GPT-2, fp32 += bf16", gpt2_shapes(), bfloat16, False, Goal(0.88)),
            ("GPT-2, fp32 lerp to bf16", gpt2_shapes(), bfloat16, True, Goal(0.88)),
        ]
    return [
        Contest("lists", name, goal, partial(lists, shapes, dtype, lerp))
        for name, shapes, dtype, lerp, goal in rows
    ]
