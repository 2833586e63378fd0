"""Runs every GPU route, for compute-sanitizer to watch."""

import os
import warnings
from functools import partial

# An allocation a tensor, so that memcheck knows where each one ends.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch
from torch.nn import functional as F

import add2
from enabled_calls import CALLS
from reduction_support import CHAINS, NORMS, assert_as_eager, drawn, rows
from support import random, same_bits, taking, warm_up
from tables import LAYOUTS, OPERATORS, operands_for
from training_support import BF16, FP32, normal
from training_support import assert_as_eager as assert_step_as_eager

PAIRS = [
    *((dtype, dtype) for dtype in (torch.int8, torch.bfloat16, torch.float64, torch.complex128)),
    (torch.float32, torch.bfloat16),
    (torch.int16, torch.float16),
]


def operands(layout, dtypes):
    return [
        LAYOUTS[layout](lambda *shape, dtype=dtype: random(shape, dtype, "cuda"))[k]
        for k, dtype in enumerate(dtypes)
    ]


for layout in LAYOUTS:
    for op in OPERATORS:
        inputs = operands_for(op, layout, torch.float32, "cuda")
        op.check(op.function(*inputs), inputs)
    for dtypes in PAIRS:
        a, b = operands(layout, dtypes)
        assert same_bits(add2.add(a, b), a + b)
    assert same_bits(add2.add(b, 3), b + 3)

a, b = random((2101, 2103), torch.float16, "cuda"), random((2103, 2101), torch.int16, "cuda").T
assert same_bits(add2.add(a, b), a + b)  # Large enough to be walked in patches.

for dtype in (torch.float32, torch.bfloat16):
    sizes = [1, 7, 1024, 5003, 70_001] * 40
    targets = [random((n + i % 3,), device="cuda")[i % 3 :] for i, n in enumerate(sizes)]
    others = [random((n + i % 7,), dtype, "cuda")[i % 7 :] for i, n in enumerate(sizes)]
    expected = list(map(torch.add, targets, others))
    add2.foreach_add_(targets, others)
    assert all(map(same_bits, targets, expected))

for dtype in (torch.bfloat16, torch.float32):
    x, y = (random((2048, n * 1024), dtype, "cuda")[:, :1024] for n in (1, 2))
    with taking("cuda", verify=True):
        for call in CALLS.values():
            warm_up(partial(call, x, y))

for name in ("mean", "layer_norm", "softmax"):
    function, lengths = CHAINS[name]
    for length in lengths[1::2]:
        shapes = (37, length), (37, length), (length,)
        assert_as_eager(function, [rows(shape, torch.bfloat16) for shape in shapes])
assert_as_eager(lambda x: x.log_softmax(-1), [rows((70, 20_004), torch.bfloat16)])
image, weight = (
    random((1, 32, 400, 401), torch.bfloat16, "cuda"),
    random((32,), torch.bfloat16, "cuda"),
)
assert_as_eager(lambda x, w: torch.group_norm(x, 32, w, w), [image, weight])
for shape in ((1031, 100), (300, 4096), (66_001, 36)):
    with taking("cuda", verify=True):
        x, w, b, grad = drawn(shape, torch.bfloat16)
        for _ in range(3):
            NORMS["layer_norm"](*(each.requires_grad_() for each in (x, w, b))).backward(grad)
index = torch.randint(77, (501, 499), device="cuda").expand(9, -1, -1)
assert_as_eager(lambda x: x.gather(-1, index), [rows((9, 501, 77), torch.bfloat16)])

with warnings.catch_warnings():
    warnings.filterwarnings("error", "add2")
    for shape, layout in [
        ((9, 24, 7, 7), "contiguous"),
        ((5, 40, 31, 30), "contiguous"),
        ((9, 72, 31, 29), "channels last"),
        ((4, 33, 5, 5), "channels last"),
    ]:
        x, weight = normal(shape, BF16, layout=layout, grad=True), normal(shape[1], FP32, grad=True)
        assert_step_as_eager(
            lambda x, w: F.dropout(F.batch_norm(x, None, None, w, w, True).relu(), 0.1),
            [x, weight],
            "native_batch_norm_backward native_dropout",
        )
    for shape, axis in [((2041, 130), 0), ((63, 96), 0), ((3, 140_001), 1), ((9, 33, 49), (0, 2))]:
        assert_step_as_eager(
            lambda x, axis: (x * 0.75).sum(axis), [normal(shape, BF16), axis], "sum"
        )
    x, weight = normal((3, 64, 31, 33), BF16, grad=True), normal(64, BF16, grad=True)
    assert_step_as_eager(
        lambda x, w: F.group_norm(x, 8, w, w), [x, weight], "native_group_norm_backward"
    )
    x = normal((9, 25_003), BF16, grad=True)
    assert_step_as_eager(lambda x: (x * 3).softmax(-1), [x], "_softmax_backward_data")

weights = [torch.randn(n, device="cuda", requires_grad=True) for n in (1, 7, 5003, 70_001)]
optimizer = add2.fuse(torch.optim.AdamW(weights))
for weight in weights:
    weight.grad = torch.randn_like(weight)
with taking("cuda", verify=True):
    warm_up(optimizer.step)

print(f"{len(LAYOUTS)} layouts, the lists, the reductions and enable() agree with torch")
