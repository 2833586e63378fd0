"""Random differential cases for add: value bits, strides, untouched memory and error types.

The tests run a few thousand. For more: python tests/fuzz.py --device cuda --cases 100000
"""

import argparse
import functools
import math
import random
import warnings

import torch

import add2
import support

POOL_ELEMENTS = 1 << 24


@functools.cache
def pool(dtype, device, special):
    return support.random((POOL_ELEMENTS,), dtype, device, special)


def draw_shape(rng, device):
    rank = rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 8])
    # One in four is large enough for the GPU's packed routes, one in fifty for the CPU's threads.
    is_large = rng.random() < (0.25 if device == "cuda" else 0.02)
    if not is_large or rank == 0:
        return [
            rng.choice([0, *[1, 2, 3, 4, 5, 8, 17][: 3 if rank > 5 else 7] * 9])
            for _ in range(rank)
        ]
    total = rng.choice([18.5, 19.5, 20.2, 22.1]) if device == "cuda" else 16.5
    cuts = [0, *sorted(rng.uniform(0, total) for _ in range(rank - 1)), total]
    shape = [round(2 ** (cuts[d + 1] - cuts[d])) for d in range(rank)]
    return [-(-n // 16) * 16 if n > 32 else n for n in shape] if rng.random() < 0.5 else shape


def draw_view(rng, shape, dtype, device, special):
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    strides, step, gaps = [0] * len(shape), 1, rng.choice([0, 0, 0, 1])
    for d in reversed(order):
        if gaps and rng.random() < 0.5:
            step, gaps = rng.choice([2 * step, step + 1, step + (16 if step > 16 else 2)]), 0
        strides[d] = step
        step *= max(shape[d], 1)
    offset = 16 * rng.randrange(1000) + rng.choice([0, 0, rng.randrange(16)])
    if offset + step + 32 > POOL_ELEMENTS:
        return pool(dtype, device, special)[: math.prod(shape)].view(shape)
    return pool(dtype, device, special).as_strided(shape, strides, offset)


def draw_operand(rng, shape, dtype, device, numbers, special):
    kind = rng.random()
    if kind < 0.08:
        return rng.choice(numbers)
    if kind < 0.16:
        return draw_view(rng, [], dtype, rng.choice(["cpu", device]), special)
    own = list(shape)
    if kind < 0.5:
        own = [n if rng.random() < 0.6 else 1 for n in own[rng.randint(0, len(own)) // 2 :]]
    if own and rng.random() < 0.01:
        own[-1] += 1
    view = draw_view(rng, own, dtype, device, special)
    can_expand = all(
        n in (1, full) for n, full in zip(reversed(own), reversed(shape), strict=False)
    )
    return view.expand(shape) if can_expand and rng.random() < 0.15 else view


def private_copy(view):
    """The same view of a copy of its memory, and that copy, with a margin on each side."""
    start = max(view.storage_offset() // 16 - 1, 0) * 16
    span = 1 + sum(max(n - 1, 0) * step for n, step in zip(view.shape, view.stride(), strict=True))
    memory = view.as_strided((view.storage_offset() - start + span + 16,), (1,), start).clone()
    return memory.as_strided(view.shape, view.stride(), view.storage_offset() - start), memory


def outcome(library, a, b, alpha, form, target):
    try:
        if form == "new":
            return [library.add(a, b, alpha=alpha)]
        target, memory = private_copy(target)
        if form == "out":
            library.add(a, b, alpha=alpha, out=target)
        else:
            (add2.add_ if library is add2 else torch.Tensor.add_)(target, b, alpha=alpha)
        # A resized `out` may have grown its storage by a part that nobody wrote.
        return [target, memory]
    except (RuntimeError, TypeError) as error:
        return type(error)


def describe(x):
    return (
        f"{x.dtype}{list(x.shape)}{x.stride()}+{x.storage_offset()} on {x.device}"
        if torch.is_tensor(x)
        else repr(x)
    )


def check_case(rng, device):
    # On the CPU alpha and numbers follow CUDA's rounding, so only exact ones can be compared.
    inexact = [1.001, -0.3, 1e-3, 12345.678, 1000, 0.7 - 0.1j] if device == "cuda" else []
    numbers = [True, 0, 3, -2, 1.5, 2j, *inexact]
    alpha = 1 if rng.random() < 0.6 else rng.choice([True, False, 0, 2, -1, 0.5, 2j, *inexact])
    special = device == "cuda" or alpha == 1
    shape, first = draw_shape(rng, device), rng.choice(support.DTYPES + support.FLOATS[:3] * 2)
    dtypes = [
        first if rng.random() < 0.6 else rng.choice(support.DTYPES + support.FLOATS)
        for _ in range(3)
    ]
    a, b = (draw_operand(rng, shape, dtype, device, numbers, special) for dtype in dtypes[:2])
    form = rng.choice(["new", "new", "out", "in place"])
    if not any(torch.is_tensor(x) and x.device.type == device for x in (a, b)):
        a = draw_view(rng, shape, dtypes[0], device, special)
    target = None
    if form != "new":
        target = draw_view(
            rng, [0] if form == "out" and rng.random() < 0.2 else shape, dtypes[2], device, special
        )

    actual, expected = (outcome(library, a, b, alpha, form, target) for library in (add2, torch))
    if isinstance(expected, list) and isinstance(actual, list):
        agree = (
            all(map(support.same_bits, actual, expected))
            and actual[0].stride() == expected[0].stride()
        )
    else:
        agree = actual == expected
    call = f"{form}: {describe(a)} + {alpha!r} * {describe(b)} into {describe(target)}"
    assert agree, f"{call}:\n{actual}\n{expected}"
    return isinstance(expected, list)


def fuzz(device, seed, cases):
    """Returns how many of the cases were valid calls."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About resized outputs and complex32.
        return sum(check_case(rng, device) for _ in range(cases))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100_000)
    options = parser.parse_args()
    valid = fuzz(options.device, options.seed, options.cases)
    print(
        f"{options.cases} cases agree with torch: {valid} results, {options.cases - valid} errors"
    )
