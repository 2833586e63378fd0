"""Norms, softmax and cross-entropy under add2.fuse, beside eager and torch.compile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

import add2
from fuse import differing, rms_norm
from results import Goal, Results, Row, argument_parser, with_progress
from timing import Work, device_clock, forward_and_backward, memory_limit, peak_megabytes, race

ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Case:
    function: Callable[..., object]
    shapes: list[tuple[int, ...]]
    passes: int  # Over the first operand.
    goal: float


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def torchs_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight)


def with_residual(x: Tensor, update: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return (total := x + update), rms_norm(total, weight)


def attention_weights(scores: Tensor, mask: Tensor) -> Tensor:
    return (scores * 0.125 + mask).softmax(-1, dtype=torch.float32).to(scores.dtype)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias, 1e-6))


def rows(length: int, weights: int) -> list[tuple[int, ...]]:
    return [(ELEMENTS // length, length), *[(length,)] * weights]


CASES = {
    **{f"layer_norm, {n}": Case(layer_norm, rows(n, 2), 2, 0.85) for n in (64, 96, 768, 8192)},
    **{f"rms_norm, {n}": Case(torchs_rms_norm, rows(n, 1), 2, 0.85) for n in (64, 1024, 8192)},
    **{f"Llama's RMSNorm, {n}": Case(rms_norm, rows(n, 1), 2, 0.88) for n in (128, 4096)},
    "with its residual sum": Case(with_residual, [rows(4096, 0)[0], *rows(4096, 1)], 4, 0.88),
    "scale, mask, softmax": Case(attention_weights, [(8, 8, 1024, 1024), (1024, 1024)], 2, 0.85),
    "group_norm, silu": Case(group_norm, [(4, 256, 256, 256), (256,), (256,)], 3, 0.8),
    "the same at batch 1": Case(group_norm, [(1, 128, 1024, 1024), (128,), (128,)], 3, 0.65),
}


def operands_of(case: Case) -> list[Tensor]:
    return [torch.randn(x, dtype=torch.bfloat16, device="cuda") for x in case.shapes]


def forms_of(function: Callable[..., object], compiles: bool) -> dict[str, Callable[..., object]]:
    torch._dynamo.reset()
    forms: dict[str, Callable[..., object]] = {"add2": add2.fuse(function), "torch": function}
    return forms | ({"compile": torch.compile(function, dynamic=False)} if compiles else {})


def timed(works: dict[str, Work], calls: int = 3) -> dict[str, float]:
    return race({name: device_clock(work, calls) for name, work in works.items()}, 5)


def forward_row(name: str, compiles: bool) -> Row:
    case, operands = CASES[name], operands_of(CASES[name])
    works: dict[str, Work] = {
        x: partial(form, *operands) for x, form in forms_of(case.function, compiles).items()
    }
    note = differing(works)
    return Row(
        "forward", name, timed(works), case.passes * operands[0].nbytes, Goal(case.goal), note
    )


def backward_row(length: int, with_weights: bool) -> Row:
    x, weight, bias = operands_of(Case(layer_norm, rows(length, 2), 3, 0.7))
    _, mean, inverse = torch.native_layer_norm(x, [length], weight, bias, 1e-5)
    grad, wanted = torch.randn_like(x), [True, with_weights, with_weights]

    def backward() -> list[Tensor]:
        arguments = grad, x, [length], mean, inverse, weight, bias, wanted
        return [x for x in torch.ops.aten.native_layer_norm_backward(*arguments) if x is not None]

    works: dict[str, Work] = {"add2": add2.fuse(backward), "torch": backward}
    differing(works)
    case = f"layer_norm, {length}" + ", frozen weights" * (not with_weights)
    return Row("backward", case, timed(works), 3 * x.nbytes, Goal(0.7))


def loss_row(compiles: bool) -> Row:
    logits = torch.randn(4096, 151936, dtype=torch.bfloat16, device="cuda").mul_(3).requires_grad_()
    targets, seed = torch.randint(151936, (4096,), device="cuda"), torch.ones((), device="cuda")
    works: dict[str, Work] = {
        name: partial(forward_and_backward, form, [logits], seed)  # type: ignore[arg-type]
        for name, form in forms_of(lambda x: F.cross_entropy(x.float(), targets), compiles).items()
    }
    differing(works)
    note = "{:,} MB against {:,}".format(*map(peak_megabytes, works.values()))
    case = "cross-entropy, 4096 x 151,936"
    return Row(
        "with its gradient", case, timed(works, 1), 3 * logits.nbytes, Goal(6, "torch"), note
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    options = parser.parse_args()
    if options.device != "cuda":
        raise SystemExit("on the CPU, reductions are torch's")
    results = Results.start("cuda", memory_limit("cuda"))
    results.rows += [forward_row(x, options.compile) for x in with_progress(list(CASES), CASES)]
    results.rows += [backward_row(n, x) for n in (64, 96, 768, 4096, 8192) for x in (True, False)]
    results.rows.append(loss_row(options.compile))
    results.finish(options.json)


if __name__ == "__main__":
    main()
