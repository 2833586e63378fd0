"""x * sigmoid(x) * y from add2.elementwise, beside eager, jiterator, CuPy and torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import add2
import peers
from cases import Maker
from results import Goal, Results, Row, argument_parser
from timing import (
    Work,
    device_clock,
    first_use,
    forward_and_backward,
    memory_limit,
    peak_megabytes,
    race,
    wall_clock,
)

FIRST_USE = """
x = torch.randn(1024, device=device, requires_grad=True)
(x * torch.sigmoid(x) * x).sum().backward()
start()
add2.elementwise("x * sigmoid(x) * y", inputs=("x", "y"))(x, x).sum().backward()
"""


def eager(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.sigmoid(x) * y


def contenders(x: Tensor, y: Tensor, names: list[str]) -> dict[str, Work]:
    functions: dict[str, Callable[..., Any]] = {
        "add2": add2.elementwise("x * sigmoid(x) * y", inputs=("x", "y")),
        "torch": eager,
    }
    if "compile" in names:
        functions["compile"] = torch.compile(eager, dynamic=False)
    if "jiterator" in names:
        functions["jiterator"] = torch.cuda.jiterator._create_jit_fn(
            "template <typename T> T swiglu(T x, T y) { return x / (T(1) + ::exp(-x)) * y; }"
        )
    found: dict[str, Work] = {name: partial(function, x, y) for name, function in functions.items()}
    if "cupy" in names:
        import cupy

        kernel = cupy.ElementwiseKernel("T x, T y", "T z", "z = x / (1 + exp(-x)) * y", "swiglu")
        if work := peers.on_torch_stream(kernel, (x, y)):
            found["cupy"] = work
    expected = eager(x, y)
    for name, work in found.items():
        peers.check(name, work(), expected, exact=False)
    return found


def with_numbers(device: str) -> Row:
    function = add2.elementwise("x * a + b * (x > c ? x : d)", inputs=tuple("xabcd"))
    x = torch.randn(16, device=device)
    calls = {
        "numbers": partial(function, x, 0.1, 0.2, 0.3, 0.4),
        "tensors": partial(function, *[x] * 5),
    }
    times = race({name: wall_clock(work, 500, device) for name, work in calls.items()}, 15)
    return Row("four numbers", "one call", times, goal=Goal(0.834, "tensors"))


def modulation() -> Row:
    """Forward and backward with two broadcast inputs, and the memory that it takes."""
    new = Maker("cuda")
    leaves = [new(*shape).requires_grad_() for shape in [(8, 2048, 4096), *[(8, 1, 4096)] * 2]]
    functions: dict[str, Callable[..., torch.Tensor]] = {
        "add2": add2.elementwise("x * (1 + scale) + shift", inputs=("x", "scale", "shift")),
        "torch": lambda x, scale, shift: x * (1 + scale) + shift,
    }
    grad = new(8, 2048, 4096)
    steps = {name: partial(forward_and_backward, f, leaves, grad) for name, f in functions.items()}
    times = race({name: device_clock(step, 3) for name, step in steps.items()}, 7)
    note = "{} MB against {}".format(*map(peak_megabytes, steps.values()))
    return Row("forward and backward", "x * (1 + scale) + shift", times, note=note)


def maths_on_the_cpu(name: str) -> Row:
    x = torch.rand(1 << 22) * 4 + 0.1
    calls = {
        "add2": partial(add2.elementwise(f"{name}(x)", inputs=("x",)), x),
        "torch": partial(getattr(torch, name), x),
    }
    peers.check("add2", calls["add2"](), calls["torch"](), exact=False)
    times = race({who: wall_clock(work, 10, "cpu") for who, work in calls.items()}, 15)
    return Row("maths, 2^22 fp32", name, times, goal=Goal(0.8, "torch"))


def main() -> None:
    parser = argument_parser(__doc__)
    choices = ["compile", "jiterator", "cupy"]
    parser.add_argument("--peers", nargs="*", choices=choices, default=choices)
    options = parser.parse_args()
    device, new = options.device, Maker(options.device)
    names, gpu = peers.available(options.peers, device), device == "cuda"
    results = Results.start(device, memory_limit(device))

    rows = 32768 if gpu else 512
    layouts = {
        "dense": lambda: (new(rows, 4096), new(rows, 4096)),
        "dense fp32": lambda: (new.f32(rows // 2, 4096), new.f32(rows // 2, 4096)),
        "y a row": lambda: (new(rows, 4096), new(4096)),
        "y a row, fp32": lambda: (new.f32(rows // 2, 4096), new.f32(4096)),
        "halves of one tensor": lambda: new(rows, 8192).chunk(2, -1),
    }
    clock = partial(device_clock, calls=5) if gpu else partial(wall_clock, calls=2, device=device)
    for case, make in layouts.items():
        x, y = make()
        times = race({name: clock(work) for name, work in contenders(x, y, names).items()}, 7)
        results.rows.append(
            Row("layouts", case, times, 2 * x.nbytes + y.nbytes, Goal(0.9) if gpu else None)
        )

    x, y = new.f32(16), new.f32(16)
    calls: dict[str, Work] = {**contenders(x, y, names), "add2.add": partial(add2.add, x, y)}
    times = race({name: wall_clock(work, 500, device) for name, work in calls.items()}, 15)
    results.rows.append(Row("one call", "16 elements", times, goal=Goal(0.667, "add2.add")))
    results.rows.append(with_numbers(device))
    if gpu:
        results.rows.append(modulation())
    else:
        results.rows += map(maths_on_the_cpu, ("tanh", "log", "log1p", "sin", "erf"))
    results.rows += [
        Row(
            "first use, forward and backward",
            case,
            {"add2": time},
            goal=Goal(1, "seconds") if gpu else None,
        )
        for case, time in first_use(FIRST_USE, device).items()
    ]
    results.finish(options.json)


if __name__ == "__main__":
    main()
