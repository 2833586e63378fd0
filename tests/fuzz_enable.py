"""Random calls of everything that enable() takes, on against off: bits, strides, memory and errors.

The tests run a few thousand. For more: python tests/fuzz_enable.py --device cuda --cases 200000
"""

import argparse
import random
import warnings
from unittest import mock

import torch
from torch.nn import functional as F

import add2
import fuzz
import support

aten = torch.ops.aten
NUMBERS = [True, 0, 3, -2, 1.5, 1.001, -0.3, 1e-3, 12345.678, 1e-50, float("inf")]


class Case:
    """Draws the operands of one call."""

    def __init__(self, rng, device):
        self.rng, self.device = rng, device
        self.shape = fuzz.draw_shape(rng, device)
        self.dtype = rng.choice(support.DTYPES + support.FLOATS[:3] * 12)

    def view(self, shape=None, dtype=None):
        if dtype is None:
            dtype = (
                self.dtype
                if self.rng.random() < 0.9
                else self.rng.choice([*support.FLOATS, torch.int32, torch.bool])
            )
        return fuzz.draw_view(
            self.rng, self.shape if shape is None else shape, dtype, self.device, True
        )

    def operand(self, dtype=None):
        """Perhaps broadcast, or a number."""
        return fuzz.draw_operand(
            self.rng, self.shape, dtype or self.view().dtype, self.device, NUMBERS, True
        )

    def dim(self):
        return self.rng.randint(-len(self.shape), len(self.shape) - 1) if self.shape else 0

    def arithmetic(self):
        name = self.rng.choice(["add", "sub", "rsub", "mul", "mul", "div", "div"])
        scaled = name in ("add", "sub", "rsub") and self.rng.random() < 0.3
        return (
            name,
            [self.view(), self.operand()],
            {"alpha": self.rng.choice(NUMBERS)} if scaled else {},
        )

    def addcmul(self):
        return (
            "addcmul",
            [self.view(), self.operand(), self.view()],
            {"value": self.rng.choice([1, *NUMBERS])},
        )

    def unary(self):
        name = self.rng.choice(["neg", "silu", "gelu", "sigmoid", "tanh"])
        options = {"approximate": self.rng.choice(["none", "tanh"])} if name == "gelu" else {}
        if name != "neg" and self.rng.random() < 0.5:
            return f"{name}_backward", [self.view(), self.view()], options
        return name, [self.view()], options

    def copy(self):
        if self.rng.random() < 0.5:
            return "copy_", [self.view(), self.operand()], {}
        return "_to_copy", [self.view()], {"dtype": self.rng.choice([self.dtype, *support.FLOATS])}

    def select(self):
        if self.rng.random() < 0.5:
            return "where", [self.operand(torch.bool), self.view(), self.operand()], {}
        return "masked_fill", [self.view(), self.operand(torch.bool), self.rng.choice(NUMBERS)], {}

    def join(self):
        name, dim, parts = self.rng.choice(["cat", "stack"]), self.dim(), []
        for _ in range(self.rng.choice([1, 2, 2, 2, 3, 4])):
            shape = list(self.shape)
            if name == "cat" and shape and self.rng.random() < 0.3:
                shape[dim] = self.rng.randint(0, shape[dim])
            parts.append(self.view(shape))
        return name, [parts, dim], {}

    def pad(self):
        widths = [
            self.rng.choice([0, 0, 1, 1, 2, 8, -1]) for _ in range(2 * self.rng.randint(1, 2))
        ]
        small = (
            self.shape
            if self.view().numel() * 8 < fuzz.POOL_ELEMENTS or min(self.shape) > 8
            else [3, 4]
        )
        return "constant_pad_nd", [self.view(small), widths, self.rng.choice(NUMBERS)], {}

    def roll(self):
        dims = [self.dim() for _ in range(self.rng.randint(1, 3))]
        return "roll", [self.view(), [self.rng.randint(-9, 9) for _ in dims], dims], {}

    def image(self):
        x = self.view(
            [min(n, 70) for n in [*self.shape[:3], 1, 3, 2][:3]] + [self.rng.choice([1, 3, 8])]
        )
        x = x.contiguous(memory_format=torch.channels_last) if self.rng.random() < 0.3 else x
        # Without channels, torch's CUDA batch norm divides by zero, which kills the process.
        if self.rng.random() < 0.5 or x.numel() == 0:
            return "upsample_nearest2d", [x, [2 * n for n in x.shape[2:]]], {}
        columns = [self.view([x.shape[1]], x.dtype) for _ in range(4)]
        return "native_batch_norm", [x, *columns, False, 0.1, 1e-5], {}

    def reduce(self):
        """On either side of a length at which torch's order changes, or our shape."""
        edge = self.rng.choice([8, 32, 128, 512, 1024, 2048, 9216, 10240, 12256, 24512])
        length = edge + self.rng.choice([0, 0, 0, -8, -4, -1, 1, 4, 8])
        name = self.rng.choice(["layer_norm", "rms_norm", "group_norm", "softmax", "log_softmax"])
        rows = self.rng.choice([1, 2, 9, 37] if name != "group_norm" else [128])
        x = self.view([1, rows, length])
        if name.endswith("softmax"):
            return name, [x, -1], {}
        if name == "group_norm":
            return name, [x, 8, *(self.view([rows], x.dtype) for _ in range(2))], {}
        weights = self.rng.randint(0, 1 + (name == "layer_norm"))
        return name, [x, [length], *(self.view([length], x.dtype) for _ in range(weights))], {}


KINDS = [Case.arithmetic] * 4 + [Case.addcmul, Case.pad, Case.roll, Case.image, Case.reduce]
KINDS += [Case.unary, Case.copy, Case.select, Case.join] * 2


def outcome(name, arguments, options, form, out):
    """The results, then any memory that was written to."""
    function = getattr(torch, name, None) or getattr(F, name, None) or getattr(aten, name)
    try:
        if form == "in place":
            target, memory = fuzz.private_copy(arguments[0])
            return [
                getattr(aten, name.removesuffix("_") + "_")(target, *arguments[1:], **options),
                memory,
            ]
        if form == "out":
            out, memory = fuzz.private_copy(out)
            keyword = "grad_input" if name.endswith("backward") else "out"
            return [getattr(aten, name)(*arguments, **options, **{keyword: out}), memory]
        result = function(*arguments, **options)
        return list(result) if isinstance(result, tuple) else [result]
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        return type(error), str(error)


def draw_call(rng, device):
    case = Case(rng, device)
    name, arguments, options = rng.choice(KINDS)(case)
    form = "in place" if name == "copy_" else rng.choice(["new", "new", "out", "in place"])
    if form == "in place" and not hasattr(aten, name.removesuffix("_") + "_"):
        form = "new"
    out = None
    if form == "out":
        plain = outcome(name, arguments, options, "new", None)
        if (
            not isinstance(plain, list)
            or len(plain) > 1
            or plain[0].numel() * 2 > fuzz.POOL_ELEMENTS
        ):
            return name, arguments, options, "new", None
        shape = [0] if rng.random() < 0.2 else list(plain[0].shape)
        out = case.view(shape, plain[0].dtype if rng.random() < 0.9 else None)
    return name, arguments, options, form, out


def agree(actual, expected, exact):
    if not isinstance(actual, list) or not isinstance(expected, list):
        return actual == expected
    if [(x.shape, x.stride(), x.dtype) for x in actual] != [
        (x.shape, x.stride(), x.dtype) for x in expected
    ]:
        return False
    return not exact or all(map(support.same_bits, actual, expected))


def fuzz_enable(device, seed, cases, coverage=support.Coverage.EXACT):
    """Returns the counts."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    # torch prints the tensors of a call that fits no overload, which would take most of the time.
    briefly = mock.patch.object(torch.Tensor, "__repr__", fuzz.describe)
    with support.taking(device, coverage), briefly, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About resized outputs and complex32.
        warnings.filterwarnings("error", "add2")
        for start in range(0, cases, 50):  # Flipping the switch takes milliseconds.
            add2.disable(device)
            calls = [draw_call(rng, device) for _ in range(min(50, cases - start))]
            expected = [outcome(*call) for call in calls]
            add2.enable(device)
            for call in calls:
                if support.reduces(call[0]):
                    outcome(*call)
            actual = [outcome(*call) for call in calls]
            add2.disable(device)
            for call, got, wanted in zip(calls, actual, expected, strict=True):
                described = torch.utils._pytree.tree_map(fuzz.describe, call)
                assert agree(got, wanted, coverage != support.Coverage.EVERYTHING), f"{described}"
    return add2.stats()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=200_000)
    options = parser.parse_args()
    print(fuzz_enable(options.device, options.seed, options.cases))
    print(f"{options.cases} cases agree with torch")
