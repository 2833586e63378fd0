"""Seeded random programs under add2.fuse, in random surroundings, against eager.

Between any two operators, and between the two passes, code that the recorder does not hear of may
read or write a tensor: see outsiders.py.

It compares all that a user can see: values, strides, gradients and None, shared memory, versions,
the calls of hooks, the random state, errors, and what was written before an error.

The tests run a few. For more: python tests/fuzz_fuse.py --device cuda --cases 5000
"""

import argparse
import collections
import contextlib
import functools
import random
import warnings

import torch
from torch.utils.checkpoint import checkpoint

import add2
import fuzz
import support
from outsiders import READERS, WRITERS, in_a_thread

# In these, a to c are tensors, m is a mask and n a number.
EXACT = """
    a + b; a - b; a * b; a / b; a * n; a + n; n - a; a / n; n / a; -a; a.abs(); a ** 2; a.sign()
    a.floor(); a.round(); a > b; a <= n; a != b; m & (a < b); ~m; m.logical_or(a)
    torch.where(m, a, b); torch.where(a > 0, b, n); a.masked_fill(m, n); a.float(); a.bfloat16()
    a.half(); a.to(b.dtype); a.contiguous(); a.clone(); a.isnan(); a * m; a / torch.tensor(n)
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
    a[..., ::2][..., 1:-1].sum(-1, True); a[..., :2][..., 1:] + b[..., :1]
    torch.stack((t := F.pad(a, (0, 1)), t * 2), -1).flatten(-2)[..., : a.size(-1)]
"""
OTHERS = """
    a.float().mean(-1, keepdim=True); a.flip(-1); a.cumsum(-1); a * a.numel(); F.dropout(a, 0.1)
    torch.zeros_like(a); a.data; a.roll(1, 0); a.sum(-1, True); a.amax(-1, True); a.softmax(-1)
    (t := torch.empty_like(a), t[..., ::2].fill_(2), t[..., 1::2].copy_(a[..., 1::2] * 3))[0]
    a.log_softmax(-1); F.layer_norm(a, a.shape[-1:]); a.mean(-1).unsqueeze(-1)
    F.pad(a, (0, 0)); a.flip(-1).add_(b) * c; a.flip(-1).mul_(n).sub_(b).softmax(-1)
    a.flip(0).neg_(); (t := a.flip(0), u := t * 2, t[..., ::2].mul_(3), t[..., ::2].sum() + u)[-1]
"""
# What a program may do besides computing. `fuse` is add2's or nothing, and `see` takes a note.
FEATURES = """
    fuse(lambda a, b: a * b + a)(a, b); hooked(a * b, see); see(a * 2); see(a + b).detach() * b
    checkpoint(lambda a, b: (a + b) * b, a, b, use_reentrant=False); Tripled.apply(a * b)
    checkpoint(fuse(lambda a, b: (a - b) * a), a, b, use_reentrant=True)
    checkpoint(fuse(lambda a, b: (a - b) * a), a, b, use_reentrant=False)
    torch.no_grad()(torch.mul)(a, b); a + len((b * 2).tolist() if b.numel() < 999 else [])
    elsewhere(lambda x: x * x, a - b); inner_gradient(a * b, c); retained(a - b, see)
"""
WRITES = """
    a.mul_(n); a.add_(b); a.sub_(b, alpha=n); a.copy_(b); a.mul_(b); a.masked_fill_(m, n)
    a.neg_(); a.lerp_(b, 0.9); a.addcmul_(b, c, value=n); a[..., ::2].mul_(b[..., 1::2])
    a[0].add_(b[-1]); a.chunk(2, -1)[0].copy_(b.chunk(2, -1)[1]); torch.add(b, c, out=a)
    a.zero_(); a.clamp_(max=n)
"""
# A reader or a writer is made for a, perhaps some operators before it is used. `earlier` are a
# reader and a writer that were made before the call.
OUTSIDE = """
    (see(reader(a)()), b)[1]; (writer(a)(), b)[1]; (t := a * b, writer(a)(), t + a)[-1]
    (w := writer(a), t := a - n, w(), t)[-1]; (r := reader(a), a.mul_(n), see(r()), b)[-1]
    (t := a * 2, t.add_(1), see(reader(t)()), t)[-1]; (see(earlier[0]()), a)[1]
    (t := a.flip(0), t.add_(1), writer(t)(), t)[-1]; (earlier[1](), a)[1]
"""


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad + ctx.saved_tensors[0]


class Injected(BaseException):
    """As Ctrl-C is."""


def hooked(x, see):
    if x.requires_grad:
        x.register_hook(lambda grad: see(grad) * 2)
    return x


def retained(x, see):
    if x.requires_grad:
        x.retain_grad()
        see(lambda: x.grad)
    return x


def elsewhere(function, x):
    """Without a gradient, whose order among another thread's would be left to chance."""
    return in_a_thread(function, x.detach())


def inner_gradient(x, y):
    result = x * y + x
    if not (x.requires_grad and result.requires_grad):
        return result
    return torch.autograd.grad(result, x, torch.ones_like(result), retain_graph=True)[0] * x


def choices(text):
    return [part.strip() for line in text.splitlines() for part in line.split(";") if part.strip()]


def draw_program(rng, device, writes, has_outsiders):
    pool = choices(EXACT) * (2 if device == "cuda" else 6) + choices(ROUNDED) + choices(VIEWS) * 2
    pool += choices(OTHERS) + choices(FEATURES) * 2 + choices(WRITES) * (4 * writes)
    pool += choices(OUTSIDE) * (len(pool) // 36 * has_outsiders)
    names, lines = ["x0", "x1", "x2"], []
    for i in range(rng.randint(2, 9)):
        a, b, c = (rng.choice(names[-2:] if rng.random() < 0.5 else names) for _ in range(3))
        step, number = rng.choice(pool), rng.choice([2, -1, 0.3, 1.001, 1e-3, 70000.0])
        if step in choices(OUTSIDE):
            step = step.replace("reader", f"READERS[{rng.choice([*READERS])!r}]")
            step = step.replace("writer", f"WRITERS[{rng.choice([*WRITERS])!r}]")
        lines.append(f"v{i} = (lambda a, b, c, n: {step})({a}, {b}, {c}, {number})")
        if step not in choices(WRITES):
            is_mask = (
                step[0] in "m~"
                or step.endswith("isnan()")
                or step.split()[1:2] in ([">"], ["<="], ["!="])
            )
            lines[-1] += f"; m = v{i}" if is_mask else ""
            names += [f"v{i}"] * (not is_mask)
    if rng.random() < 0.08:
        lines.insert(rng.randint(1, len(lines)), "raise Injected")
    returned = dict.fromkeys([names[-1], *rng.sample([*names, "m"], rng.randint(0, 2))])
    return "\n    ".join(["def program(x0, x1, x2, m):", *lines, f"return {', '.join(returned)},"])


# Each is given the function, and returns what stands for it.
SETTINGS = {
    "plain": lambda f: f,
    "checkpoint": lambda f: functools.partial(checkpoint, f, use_reentrant=False),
    "reentrant checkpoint": lambda f: functools.partial(checkpoint, f, use_reentrant=True),
    "offloaded": lambda f: within(torch.autograd.graph.save_on_cpu(), f),
    "packed": lambda f: within(
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x), f
    ),
    "inference": lambda f: torch.inference_mode()(f),
    "autocast": lambda f: lambda *xs: torch.autocast(xs[0].device.type, torch.bfloat16)(f)(*xs),
}


def within(context, function):
    def call(*args):
        with context:
            return function(*args)

    return call


def draw_scene(rng, has_outsiders):
    return {
        # Each is made for one of the operands.
        "earlier": has_outsiders
        and [(rng.choice([*kinds]), rng.randrange(3)) for kinds in (READERS, WRITERS)],
        "between": has_outsiders and rng.choice([None, "earlier", *WRITERS]),
        "overwritten": rng.randrange(4),  # An operand, or the first result.
        "setting": rng.choice([*SETTINGS, *["plain"] * 6]),
        "micro_batches": rng.choice([1, 1, 2]),
        "passes": rng.choice([1, 1, 1, 2]),
        "used_before": rng.random() < 0.3,
        "used_after": rng.random() < 0.3,
        "are_leaves": rng.random() < 0.6,
        "hooks": rng.random() < 0.2,
        "used_results": rng.choice([1, 3]),
        "inference_operand": rng.random() < 0.05,
        "second_order": rng.random() < 0.08,
        "aliases": rng.random() < 0.1,
    }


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
    chance = 0.2 if writes else 0.8
    return operands, [x.is_floating_point() and rng.random() < chance for x in operands]


def train(function, copies, scene, see, earlier):
    """One micro-batch."""
    inputs = [x.clone() if x.requires_grad and not scene["are_leaves"] else x for x in copies]
    inputs[1] = inputs[0] if scene["aliases"] else inputs[1]
    for x in inputs if scene["hooks"] else ():
        hooked(x, see)
    others = [inputs[0] * 0.3] * scene["used_before"]
    results = list(map(see, function(*inputs)))[: scene["used_results"]]
    if scene["between"] == "earlier":
        earlier[1]()
    elif scene["between"]:
        WRITERS[scene["between"]]([*inputs[:3], results[0]][scene["overwritten"]])()
    others += [inputs[0] * 0.7, inputs[1] + 1] * scene["used_after"]
    ends = [x for x in (*results, *others) if x.requires_grad]
    seeds = [see(torch.randn(x.shape, dtype=x.dtype, device=x.device)) for x in ends]
    if ends and scene["second_order"]:
        leaves = [x for x in copies if x.requires_grad]
        first = torch.autograd.grad(ends, leaves, seeds, create_graph=True, allow_unused=True)
        ends = [x.sum() for x in map(see, first) if x is not None and x.requires_grad]
        seeds = None
    for done in range(scene["passes"] if ends else 0):
        torch.autograd.backward(ends, seeds, retain_graph=done + 1 < scene["passes"])


def outcome(text, fuse, operands, needs_grad, scene):
    """All that could be seen, in order."""
    seen = []
    scope = {
        **globals(),
        "F": torch.nn.functional,
        "fuse": fuse,
        "see": lambda x: (seen.append(x), x)[1],
    }
    exec(text, scope)
    copies, memories = map(list, zip(*map(fuzz.private_copy, operands), strict=True))
    for x, needed in zip(copies, needs_grad, strict=True):
        x.requires_grad_(needed)
    if scene["inference_operand"]:
        copies[2] = torch.inference_mode()(torch.clone)(copies[2])
    torch.manual_seed(0)
    function = SETTINGS[scene["setting"]](fuse(scope["program"]))
    try:
        made = zip((READERS, WRITERS), scene["earlier"] or (), strict=False)
        scope["earlier"] = [kinds[name](copies[i]) for kinds, (name, i) in made]
        for _ in range(scene["micro_batches"]):
            train(function, copies, scene, scope["see"], scope["earlier"])
    except (RuntimeError, TypeError, IndexError, Injected) as error:
        seen.append(type(error).__name__ + " of add2's" * ("add2" in str(error)))
    seen = [x() if callable(x) else x for x in seen] + [x.grad for x in copies] + copies
    tensors = [x for x in seen if torch.is_tensor(x) and not x._is_zerotensor()]
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    sharing = [addresses.index(x) for x in addresses]
    versions = [x._version for x in copies if not x.is_inference()]
    return [*seen, *memories, torch.rand(4, device=copies[0].device), str((sharing, versions))]


def agree(a, b):
    if not torch.is_tensor(a) or not torch.is_tensor(b):
        return a == b if isinstance(a, str) else a is b
    if (a.shape, a.dtype, a.requires_grad) != (b.shape, b.dtype, b.requires_grad):
        return False
    a, b = (x.clone() if x._is_zerotensor() else x for x in (a, b))
    assert all(n == 1 or x == y for n, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))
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
    writes, has_outsiders = rng.random() < 0.35, rng.random() < 0.5
    text = draw_program(rng, device, writes, has_outsiders)
    drawn = (*draw_operands(rng, device, writes), draw_scene(rng, has_outsiders))
    described = f"{text}\n{list(map(fuzz.describe, drawn[0]))} {drawn[1:]}"
    expected = outcome(text, lambda f: f, *drawn)
    # At the first call torch runs the steps, and at the second the kernels do.
    for _ in range(2):
        actual = []
        with warnings.catch_warnings():
            # The sign of a float64 NaN is up to the compiler, so a self-check may reject a kernel.
            if any(x.dtype == torch.float64 for x in drawn[0]):
                warnings.filterwarnings("ignore", "add2.*steps aside")
            log = add2._C.fuse_log(lambda to=actual: to.extend(outcome(text, add2.fuse, *drawn)))
        facts = [[x for x in each if isinstance(x, str)] for each in (actual, expected)]
        assert len(actual) == len(expected) and facts[0] == facts[1], f"{described}\n{facts}"
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            try:
                assert agree(*pair), "values differ"
            except AssertionError as error:
                # As x.mul_(x[..., :1]) does on a GPU.
                again = (outcome(text, lambda f: f, *drawn)[i] for _ in range(3))
                if not all(agree(x, pair[1]) for x in again):
                    return "racy in eager"
                raise AssertionError(f"{described}\nitem {i} of {len(actual)}: {error}") from None
        strides = [each[0].stride() for each in (actual, expected) if torch.is_tensor(each[0])]
        assert strides[:1] == strides[1:], described
    if not log.kernels:
        return "left to torch"
    return "ran kernels" if any(x.has_run for x in log.kernels) else "planned kernels"


def fuzz_fuse(device, seed, cases, keep_going=False, compiles=True):
    """Without `compiles` the CPU records all that a GPU would, and torch runs every step."""
    add2.fuse(lambda: None)()
    counts = collections.Counter()
    recording = contextlib.nullcontext() if compiles else support.recording_everything()
    with warnings.catch_warnings(), recording:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "add2")
        for case in range(seed, seed + cases):
            try:
                counts[check_case(random.Random(case), device)] += 1
            except (AssertionError, UserWarning) as error:
                if not keep_going:
                    raise
                # A kernel that fails its self-check costs speed, and no bit.
                counts["stepped aside" if isinstance(error, Warning) else "mismatched"] += 1
                print(f"seed {case}: {error}", flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--no-kernels", action="store_true", help="on the CPU: compile nothing")
    options = parser.parse_args()
    counts = fuzz_fuse(options.device, options.seed, options.cases, True, not options.no_kernels)
    print(dict(counts))
    raise SystemExit(counts["mismatched"] > 0)
