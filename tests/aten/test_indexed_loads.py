"""embedding, index_select, gather and roll fuse with their neighbours, and keep torch's errors.

torch adds up the gradients of repeated indices with atomics, in no fixed order. So wherever these
tests take such a gradient, no index is repeated.
"""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import add2
from support import ROOT, random, run_python
from training_support import (
    BF16,
    DTYPES,
    FP16,
    FP32,
    assert_as_eager,
    case_id,
    normal,
    taking_small_calls,
)

pytestmark = pytest.mark.filterwarnings("error:add2")


def indices(shape, limit, device="cuda", dtype=torch.int64):
    """They include the first and the last valid one."""
    index = torch.randint(limit, shape, device=device, dtype=dtype)
    index.view(-1)[0], index.view(-1)[-1] = 0, limit - 1
    return index


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("width", "dtype", "layout", "index_dtype"),
    [
        (768, BF16, "contiguous", torch.int64),
        (768, FP32, "contiguous", torch.int32),
        (100, FP16, "contiguous", torch.int64),
        (33, BF16, "contiguous", torch.int32),
        (1, FP32, "contiguous", torch.int64),
        (64, BF16, "offset 1", torch.int64),
        (64, BF16, "padded 2", torch.int64),
        (64, FP32, "transposed", torch.int64),
    ],
    ids=case_id,
)
def test_token_and_position_embeddings(width, dtype, layout, index_dtype):
    def function(ids, tokens, positions):
        places = torch.arange(ids.size(1), device=ids.device)
        return F.embedding(ids, tokens, padding_idx=0) * 1.5 + F.embedding(places, positions)

    # With so few indices, the gradient of an embedding is deterministic even where they repeat.
    tables = [normal((rows, width), dtype, layout=layout, grad=True) for rows in (1001, 80)]
    assert_as_eager(function, [indices((5, 77), 1001, dtype=index_dtype), *tables], "index_select")


@pytest.mark.cuda
def test_embeddings_before_a_norm_and_dropout():
    def function(ids, table, weight):
        return F.dropout(F.layer_norm(F.embedding(ids, table) + weight, weight.shape, weight), 0.1)

    inputs = indices((4, 128), 1001), *(normal(x, BF16, grad=True) for x in ((1001, 384), 384))
    assert_as_eager(function, inputs, "index_select native_dropout")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("axis", "layout", "dtype"),
    [
        (0, "contiguous", BF16),
        (1, "contiguous", FP32),
        (-1, "contiguous", FP16),
        (1, "channels last", BF16),
        (2, "channels last", FP32),
        (0, "offset 1", BF16),
        (2, "padded 3", BF16),
    ],
    ids=case_id,
)
def test_index_select(axis, layout, dtype):
    x = normal((37, 24, 19, 40), dtype, layout=layout, grad=True)
    index = torch.randperm(x.size(axis), device="cuda")[2:]
    assert_as_eager(lambda x, i: x.index_select(axis, i) * 2 + 1, [x, index], "index_select")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("axis", "layout", "dtype"),
    [
        (0, "contiguous", FP32),
        (1, "contiguous", BF16),
        (-1, "contiguous", FP16),
        (1, "transposed", BF16),
        (-1, "offset 1", BF16),
    ],
    ids=case_id,
)
def test_gather(axis, layout, dtype):
    x = normal((21, 50, 67), dtype, layout=layout, grad=True)
    # The index is smaller than the source along every axis, and has gaps.
    index = torch.rand(x.shape, device="cuda").argsort(axis)[:19, :47, :64]
    assert_as_eager(lambda x, i: x.gather(axis, i) * 2 + 1, [x, index], "gather")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("batch", "length", "axis", "is_narrowed"),
    [
        (8, 100, -1, True),
        (9, 32_767, -1, True),
        (8, 100, 1, True),
        (7, 100, -1, False),
        (8, 32_768, -1, False),
    ],
)
def test_an_index_that_a_batch_shares_is_loaded_in_int16(batch, length, axis, is_narrowed):
    def function(x, index):
        return x.gather(axis, index[1:].expand(batch, -1, -1)) * 2

    x = normal((batch, 24, length), BF16)
    log = assert_as_eager(function, [x, indices((25, 40), x.size(axis))], "gather")
    assert any("clamp" in kernel.operators for kernel in log.kernels) == is_narrowed


@pytest.mark.cuda
@pytest.mark.parametrize("batch", [1, 4])
def test_a_load_that_is_broadcast_is_made_once(batch):
    inputs = normal((batch, 50, 64), BF16), normal((90, 64), BF16), indices((50,), 90)
    log = assert_as_eager(lambda x, table, ids: (x + F.embedding(ids, table)) * 2, inputs, "mul")
    assert any({"index_select", "mul"} <= set(x.operators) for x in log.kernels) == (batch == 1)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=case_id)
def test_special_values_and_computed_indices(dtype):
    def function(x, index):
        index = (index - 3).clamp(min=0)
        rows = x.index_select(0, index[::2])
        return -rows, -x.gather(0, index[:, None].expand(-1, x.size(1))), -F.embedding(index, x)

    inputs = random((300, 72), dtype, "cuda", special=True), indices((5001,), 303)
    assert_as_eager(function, inputs, "index_select gather")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shifts", "axes", "layout"),
    [
        ((-3, -3), (1, 2), "contiguous"),
        ((1,), (-1,), "contiguous"),
        ((8,), (-1,), "offset 1"),
        ((31, -15), (0, 2), "channels last"),
        ((5,), (), "transposed"),
    ],
    ids=case_id,
)
def test_roll(shifts, axes, layout):
    x = normal((3, 14, 14, 96), BF16, layout=layout, grad=True)
    # torch rolls several axes one at a time, and any roll can be spelled as a concatenation.
    assert_as_eager(lambda x: x.roll(shifts, axes) * 2 + x, [x], "roll|cat" if axes else "add")


def test_a_load_sees_the_values_at_its_line(device):
    def function(table, index):
        before = F.embedding(index, table)
        table.mul_(2)
        between = table.index_select(0, index)
        index.copy_(index.flip(0))
        table.add_(table.roll(1, 0))
        table.copy_(table.index_select(0, index) + 1)
        return before + between, F.embedding(index, table * 3) + 1

    assert_as_eager(function, [normal((3000, 40), FP32, device), indices((3000,), 3000, device)])


def test_empty_and_scalar_indices(device):
    def function(x, index):
        none, one = index[:0], index[0]
        loads = F.embedding(none, x), F.embedding(one, x), x.index_select(1, one)
        return [y * 2 for y in (*loads, x.index_select(0, none), x[:0].roll(1, 0), x.roll(0, 1))]

    assert_as_eager(function, [normal((9, 16), FP32, device), indices((4,), 9, device)])


def test_an_embedding_that_renormalizes_its_table(device):
    inputs = normal((50, 16), FP32, device), indices((70,), 50, device)
    assert_as_eager(lambda table, ids: F.embedding(ids, table, max_norm=1.0) * 2, inputs)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: F.embedding(i.float(), x),
        lambda x, i: F.embedding(i, x[0]),
        lambda x, i: x.index_select(0, i.view(2, 2)),
        lambda x, i: x.index_select(2, i),
        lambda x, i: x.gather(0, i),
        lambda x, i: x.gather(0, i[:, None].expand(4, 17)),
        lambda x, i: x.roll((1, 2), (0,)),
    ],
)
def test_a_malformed_call_raises_torchs_error(call, device):
    inputs = normal((9, 16), FP32, device), indices((4,), 9, device)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        call(*inputs)
    with taking_small_calls(), pytest.raises(eager.type) as fused:
        add2.fuse(lambda x, i: call(x, i) * 2)(*inputs)
    assert str(fused.value).splitlines()[0] == str(eager.value).splitlines()[0]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "call", "bad"),
    [
        ("index_select", "torch.nn.functional.embedding(index, x)", 100),
        ("index_select", "torch.nn.functional.embedding(index, x)", -1),
        ("index_select", "x.index_select(0, index)", 2**32),  # Its low 32 bits would be valid.
        ("gather", "x.gather(0, index[:, None].expand(-1, 64))", 100),
        ("gather", "x.gather(1, index.expand(100, -1))", 2**16),  # And here its low 16.
    ],
)
def test_an_index_out_of_range_is_an_error(name, call, bad):
    """A device-side assertion ruins the CUDA context, so it needs a process of its own."""
    code = f"""
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        import add2, torch
        from training_support import assert_fused, logged, taking_small_calls

        function = add2.fuse(lambda x, index: {call} * 2 + 1)
        x, index = torch.randn(100, 64, device="cuda"), torch.randint(64, (500,), device="cuda")
        with taking_small_calls():
            for _ in range(3):
                _, log = logged(lambda: function(x, index))
            assert_fused(log, {name!r})
            index[321] = {bad}
            try:
                function(x, index).cpu()
                print("No error was raised.")
            except RuntimeError as error:
                print(error)
    """
    assert "device-side assert" in run_python(code)


@pytest.mark.parametrize(
    "load",
    [lambda x, i: torch.stack([x])[0, :100], lambda x, i: x.gather(1, i), lambda x, i: x[i[:, 0]]],
    ids=["stack", "gather", "index"],
)
def test_a_load_from_a_slice_with_gaps_that_was_just_written(load, device):
    def function(x, index):
        left = (x * 3)[:, :64]
        left += 1
        return load(left, index) * 2

    inputs = normal((256, 128), FP32, device), torch.randint(64, (100, 8), device=device)
    assert_as_eager(function, inputs)
    for _ in range(3):  # On the CPU too, the later calls run kernels.
        assert torch.equal(add2.fuse(function)(*inputs), function(*inputs))


@pytest.mark.cuda
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_subnormal_gradient_of_gather_in_a_batch_of_one(is_deterministic):
    inputs = normal((1, 8, 2048), FP32, grad=True), torch.randint(2048, (1, 8, 1), device="cuda")
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        like = partial(torch.full_like, fill_value=1e-40)
        assert_as_eager(lambda x, index: (x * 1).gather(-1, index), inputs, "where", like)
    finally:
        torch.use_deterministic_algorithms(False)
