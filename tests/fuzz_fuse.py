"""Seeded random programs under add2.fuse, against eager: results, gradients, writes and errors.

The tests run a few. For more: python tests/fuzz_fuse.py --device cuda --cases 5000
"""

import argparse
import collections
import random
import warnings

import torch
from torch.nn import functional as F

import add2
import fuzz
import support

# In these, a to c are tensors, m is a mask and n a number.
EXACT = """
    a + b; a - b; a * b; a / b; a * n; a + n; n - a; a / n; n / a; -a; a.abs(); a ** 2; a.sign()
    a.floor(); a.round(); a > b; a <= n; a != b; m & (a < b); ~m; m.logical_or(a)
    torch.where(m, a, b); torch.where(a > 0, b, n); a.masked_fill(m, n); a.float(); a.bfloat16()
    a.half(); a.to(b.dtype); a.contiguous(); a.clone(); a.isnan(); a * m
"""
ROUNDED = """
    a.add(b, alpha=n); a.sub(b, alpha=n); a.addcmul(b, c); a.addcmul(b, c, value=n)
    a.addcdiv(b, c, value=n); a.lerp(b, 0.3); a.lerp(b, c); a.clamp(-0.5, n); a.clamp(min=n)
    a.clamp(b, c); torch.maximum(a, b); torch.minimum(a, b); a ** 3; a ** 0.5; a ** -2; a ** 1.7
    a ** b; 2 ** a; a.exp(); a.exp2(); a.expm1(); a.log(); a.log2(); a.log10(); a.log1p()
    a.sqrt(); a.rsqrt(); a.sin(); a.cos(); a.tan(); a.asin(); a.acos(); a.atan(); a.sinh()
    a.cosh(); a.asinh(); a.acosh(); a.atanh(); a.atan2(b); a.erf(); a.erfc(); a.tanh()
    a.sigmoid(); a.relu(); F.relu6(a); F.silu(a); F.gelu(a); F.gelu(a, approximate='tanh')
    F.mish(a); F.elu(a); F.softplus(a); F.leaky_relu(a, 0.2); F.hardswish(a); F.hardsigmoid(a)
"""
VIEWS = """
    torch.cat((-a.chunk(2, -1)[1], b.chunk(2, -1)[0]), -1)
    torch.cat((a[..., 3:], b[..., :3]), -1)
    torch.stack((a[..., 1::2], -b[..., ::2]), -1).flatten(-2); torch.cat((a, b))[1:-1][: len(a)]
    a[..., :1]; a[0]; a.mT.mT; (a * 2).mT.contiguous().mT; a.reshape(-1).view(a.shape)
    a.unbind()[-1]; torch.stack((a, b))[1]; a.expand_as(b); a.detach()
"""
OTHERS = (
    "a.float().mean(-1, keepdim=True); a.flip(-1); a.cumsum(-1); a * a.numel(); F.dropout(a, 0.1)"
)
WRITES = """
    a.mul_(n); a.add_(b); a.sub_(b, alpha=n); a.copy_(b); a.mul_(b); a.masked_fill_(m, n)
    a.neg_(); a.lerp_(b, 0.9); a.addcmul_(b, c, value=n); a[..., ::2].mul_(b[..., 1::2])
    a[0].add_(b[-1]); a.chunk(2, -1)[0].copy_(b.chunk(2, -1)[1]); torch.add(b, c, out=a)
    a.zero_(); a.clamp_(max=n)
"""


def choices(text):
    return [part.strip() for line in text.splitlines() for part in line.split(";") if line]


def draw_program(rng, device, writes):
    pool = choices(EXACT) * (2 if device == "cuda" else 6) + choices(ROUNDED) + choices(VIEWS) * 2
    pool += choices(OTHERS) + choices(WRITES) * (4 * writes)
    names, lines = ["x0", "x1", "x2"], []
    for i in range(rng.randint(2, 9)):
        a, b, c = (rng.choice(names[-2:] if rng.random() < 0.5 else names) for _ in range(3))
        step, number = rng.choice(pool), rng.choice([2, -1, 0.3, 1.001, 1e-3, 70000.0])
        lines.append(f"(lambda a, b, c, n: {step})({a}, {b}, {c}, {number})")
        lines[-1] = f"v{i} = {lines[-1]}"
        if "_(" not in step and "out=" not in step:
            is_mask = (
                step[0] in "m~"
                or step.endswith("isnan()")
                or step.split()[1:2] in ([">"], ["<="], ["!="])
            )
            lines[-1] += f"; m = v{i}" if is_mask else ""
            names += [f"v{i}"] * (not is_mask)
    returned = dict.fromkeys([names[-1], *rng.sample([*names, "m"], rng.randint(0, 2))])
    return "\n    ".join(["def program(x0, x1, x2, m):", *lines, f"return {', '.join(returned)},"])


def draw_operands(rng, device, writes):
    large = [(3, 170, 1024), (2, 513, 510)] if device == "cuda" else [(3, 100, 128)]
    shape = rng.choice([(4, 16), (3, 5, 8), (2, 6, 34), (7, 6), *large])
    first = rng.choice([*support.FLOATS[:3] * 3, torch.float64, torch.int32])
    operands = []
    for i in range(3):
        own = (
            shape
            if i == 0 or rng.random() < 0.7
            else rng.choice([shape[-1:], (*shape[:-1], 1), ()])
        )
        dtype = first if rng.random() < 0.85 else rng.choice(support.FLOATS[:3])
        operands.append(fuzz.draw_view(rng, list(own), dtype, device, rng.random() < 0.5))
    operands.append(
        fuzz.draw_view(rng, list(shape[rng.randint(0, 1) :]), torch.bool, device, False)
    )
    needs_grad = [not writes and x.is_floating_point() and rng.random() < 0.8 for x in operands]
    return operands, needs_grad, rng.random() < 0.1


def outcome(function, operands, needs_grad, aliases):
    """The results and gradients, and all memory of the arguments; or the error and that memory."""
    copies, memories = map(list, zip(*map(fuzz.private_copy, operands), strict=True))
    leaves = [x.requires_grad_() for x, needed in zip(copies, needs_grad, strict=True) if needed]
    copies[1] = copies[0] if aliases else copies[1]
    torch.manual_seed(0)
    try:
        results = list(function(*copies))
    except (RuntimeError, TypeError, IndexError) as error:
        return [type(error), *memories]
    ends = [x for x in results if x.requires_grad]
    seeds = [torch.randn(x.shape, dtype=x.dtype, device=x.device) for x in ends]
    try:
        gradients = torch.autograd.grad(ends, leaves, seeds, allow_unused=True) if ends else []
    except RuntimeError as error:
        gradients = [str(error)]
    return [*results, *gradients, *memories]


def agree(a, b):
    if not torch.is_tensor(a) or not torch.is_tensor(b):
        return a == b if isinstance(a, str) else a is b
    if (a.shape, a.dtype, a.requires_grad) != (b.shape, b.dtype, b.requires_grad):
        return False
    if support.same_bits(a.detach(), b.detach()):
        return True
    a, b = (
        torch.where(x != x, torch.nan, x.detach()) if x.is_floating_point() else x for x in (a, b)
    )
    assert not support.same_bits(a, b) or a.dtype == torch.float64, (
        f"NaN payloads differ, {a.dtype}"
    )
    return support.same_bits(a, b)


def check_case(rng, device):
    """Returns what became of the program."""
    writes = rng.random() < 0.35
    text, scope = draw_program(rng, device, writes), {"torch": torch, "F": F}
    exec(text, scope)
    drawn = draw_operands(rng, device, writes)
    described = f"{text}\n{list(map(fuzz.describe, drawn[0]))} {drawn[1:]}"
    expected, log = outcome(scope["program"], *drawn), []
    # The first call is checked by add2 itself, and the second takes the short way.
    for _ in range(2):
        try:
            actual = outcome(lambda *xs: add2._C.fuse_record(scope["program"], xs, {}, log), *drawn)
        except Exception as error:
            raise AssertionError(f"{described}\n{error!r}") from error
        assert len(actual) == len(expected), (
            f"{described}\n{[x for x in actual + expected if not torch.is_tensor(x)]}"
        )
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            try:
                assert agree(*pair), "values differ"
            except AssertionError as error:
                # As x.mul_(x[..., :1]) does on a GPU.
                if not all(agree(outcome(scope["program"], *drawn)[i], pair[1]) for _ in range(3)):
                    return "racy in eager"
                raise AssertionError(f"{described}\nitem {i} of {len(actual)}: {error}") from None
        strides = [
            [x.stride() for x in each if torch.is_tensor(x)][:1] for each in (actual, expected)
        ]
        assert strides[0] == strides[1], described
    ran = [x.execution for x in log if hasattr(x, "execution")]
    return "fused" if any(x.kernels and x.is_trusted for x in ran) else "left to torch"


def fuzz_fuse(device, seed, cases, keep_going=False):
    add2.fuse(lambda: None)()
    counts = collections.Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "add2")
        for case in range(seed, seed + cases):
            try:
                counts[check_case(random.Random(case), device)] += 1
            except AssertionError as error:
                if not keep_going:
                    raise
                counts["mismatched"] += 1
                print(f"seed {case}: {error}", flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--cases", type=int, default=5000)
    options = parser.parse_args()
    counts = fuzz_fuse(options.device, options.seed, options.cases, keep_going=True)
    print(dict(counts))
    raise SystemExit(counts["mismatched"] > 0)
