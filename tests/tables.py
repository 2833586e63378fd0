"""The operator table and the layout table. A row in either is tested against all of the other."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

import add2
from support import DTYPES, FLOATS, random, same_bits


@dataclass
class Operator:
    name: str
    arity: int
    reference: Callable
    dtypes: list = field(default_factory=lambda: FLOATS)
    exact: bool = True
    has_out: bool = True

    @property
    def function(self):
        return getattr(add2, self.name)

    def samples(self, device, shape=(3, 4), **options):
        """Small float64 operands, the last of them broadcast."""
        shapes = [shape] * (self.arity - 1) + [shape[1:] if self.arity > 1 else shape]
        return [torch.randn(s, dtype=torch.float64, device=device, **options) for s in shapes]

    def check(self, actual, operands):
        if self.exact:
            assert same_bits(actual, self.reference(*operands))
        else:
            expected = self.reference(*(x.double() for x in operands)).to(actual.dtype)
            torch.testing.assert_close(actual, expected)


def add_squares(a, b):
    common = torch.result_type(a, b)
    a, b = (x.to(torch.promote_types(common, torch.float32)) for x in (a, b))
    return (a * a + b * b).to(common)


OPERATORS = [
    Operator("add", 2, torch.add, DTYPES),
    Operator("sigmoid", 1, torch.sigmoid, exact=False),
    Operator("sigmoid_backward", 2, lambda g, y: g * (1 - y) * y, exact=False, has_out=False),
    Operator("add_squares", 2, add_squares),
    Operator("gated_add", 3, lambda residual, gate, update: residual + gate * update),
]

each_operator = pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)

# A GPU scatters small calls: it takes up to 2^21 elements to reach the strided route, and 2^22 to
# gather or to tile short rows. A CPU has no use for that many.
MORE, MANY_MORE = (2, 8) if torch.cuda.is_available() else (1, 1)

LAYOUTS = {
    "dense": lambda new: (new(600_001), new(600_001)),
    "large dense": lambda new: (new(400_000 * MANY_MORE + 1), new(400_000 * MANY_MORE + 1)),
    "small": lambda new: (new(7, 5), new(5, 7).T),
    "one element": lambda new: (new(1), new(1, 1)),
    "0-dim": lambda new: (new(), new()),
    "empty": lambda new: (new(0, 3), new(3)),
    "offset": lambda new: (new(600_003)[3:], new(600_001)[1:]),
    "0-dim operand": lambda new: (new(600_000 * MORE + 1), new()),
    "row": lambda new: (new(600 * MORE, 1024), new(1024)),
    "odd row": lambda new: (new(120 * MORE, 5027), new(5027)),
    "short row": lambda new: (new(6001, 100), new(100)),
    "short row on slices": lambda new: (new(6001, 104)[:, :100], new(100)),
    "large row of 3": lambda new: (new(1_400_000, 3), new(3)),
    "row of 3": lambda new: (new(200_000, 3), new(3)),
    "column": lambda new: (new(600 * MORE, 1024), new(600 * MORE, 1)),
    "odd column": lambda new: (new(120 * MORE, 5027), new(120 * MORE, 1)),
    "7x7 bias": lambda new: (new(12, 1024, 7, 7), new(1024, 1, 1)),
    "outer": lambda new: (new(800 * MORE, 1), new(1, 768)),
    "mask": lambda new: (new(2 * MORE, 5, 256, 256), new(2 * MORE, 1, 256, 256)),
    "expanded": lambda new: (new(600 * MORE, 1024), new(1, 1).expand(600 * MORE, 1024)),
    "halves": lambda new: new(600 * MORE, 2048).chunk(2, -1),
    "odd slices": lambda new: (new(1100 * MORE, 1031)[:, 2:1003], new(1100 * MORE, 1002)[:, 1:]),
    "step 2": lambda new: (new(600_000), new(1_200_000)[::2]),
    "large step 2": lambda new: (new(4_200_001), new(8_400_002)[::2]),
    "step 5": lambda new: (new(530_000), new(530_000, 5)[:, 1]),
    "heads swapped": lambda new: (
        new(3 * MORE, 200, 16, 64),
        new(3 * MORE, 16, 200, 64).transpose(1, 2),
    ),
    "transposed": lambda new: (new(784, 720), new(720, 784).T),
    "transposed first": lambda new: (new(720, 784).T, new(784, 720)),
    "odd transposed": lambda new: (new(771, 723), new(723, 771).T),
    "large odd transposed": lambda new: (
        new(890 * MORE + 1, 902 * MORE + 1),
        new(902 * MORE + 1, 890 * MORE + 1).T,
    ),
    "channels last": lambda new: (
        new(12 * MANY_MORE, 1024, 7, 7),
        new(12 * MANY_MORE, 7, 7, 1024).permute(0, 3, 1, 2),
    ),
    "channels last first": lambda new: (
        new(6, 14, 14, 520).permute(0, 3, 1, 2),
        new(6, 520, 14, 14),
    ),
    "RGB": lambda new: (
        new(3 * MANY_MORE, 240, 250, 3).permute(0, 3, 1, 2),
        new(3 * MANY_MORE, 3, 240, 250),
    ),
    "reversed": lambda new: (new(9, 13, 600, 8), new(8, 600, 13, 9).permute(3, 2, 1, 0)),
    "rank 12": lambda new: (new(*[3] * 12), new(*[3] * 12).permute(*range(11, -1, -1))),
}


def operands_for(op, layout, dtype, device):
    """A layout's two operands; one input gets the second, and a third is laid out as the first."""

    def new(*shape):
        return random(shape, dtype, device, special=op.exact)

    first, second = LAYOUTS[layout](new)
    return [second] if op.arity == 1 else [first, second, LAYOUTS[layout](new)[0]][: op.arity]
