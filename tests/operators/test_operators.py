"""Every operator on every layout, dtype and device, against torch."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import add2
from support import FLOATS, label, operators_run, random, same_bits
from tables import LAYOUTS, OPERATORS, each_operator, operands_for

WITH_OUT = pytest.mark.parametrize(
    "op", [op for op in OPERATORS if op.has_out], ids=lambda op: op.name
)


@each_operator
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_values_and_strides(op, layout, device):
    for dtype in op.dtypes:
        operands = operands_for(op, layout, dtype, device)
        result = op.function(*operands)
        op.check(result, operands)
        assert result.dtype == dtype
        if result.numel() > 1:
            assert result.stride() == op.reference(*operands).stride()


@each_operator
@pytest.mark.parametrize(
    "layout", ["dense", "small", "row", "offset", "transposed", "odd transposed"]
)
def test_mixed_precision(op, layout, device):
    for low in (torch.bfloat16, torch.float16):
        for dtypes in (
            [torch.float32, low, low],
            [low, torch.float32, low],
            [torch.float32, torch.float32, low],
            [low, low, torch.float64],
        ):
            operands = [operands_for(op, layout, dtypes[i], device)[i] for i in range(op.arity)]
            if operands[-1].dtype == torch.float64:
                # Of two unlike NaNs, torch's product keeps one or the other by their position.
                operands[-1].masked_fill_(operands[-1].isnan(), 1)
            op.check(op.function(*operands), operands)


@WITH_OUT
@pytest.mark.parametrize("layout", ["dense", "row", "transposed", "odd transposed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=label)
def test_out_with_gaps_keeps_its_guards(op, layout, dtype, device):
    operands = operands_for(op, layout, dtype, device)
    *outer, inner = op.function(*operands).shape
    for margin in (1, 16):
        frame = torch.full((*outer, inner + 2 * margin), 7, dtype=dtype, device=device)
        out = frame[..., margin:-margin]
        assert op.function(*operands, out=out) is out
        op.check(out, operands)
        assert (frame[..., :margin] == 7).all() and (frame[..., -margin:] == 7).all()


@WITH_OUT
def test_out_is_resized_or_cast_or_an_input(op, device):
    operands = [x.float() for x in op.samples(device)]
    expected = op.function(*operands)
    assert same_bits(op.function(*operands, out=torch.empty(0, device=device)), expected)
    assert same_bits(op.function(*operands, out=expected.double().zero_()), expected.double())
    assert same_bits(op.function(*operands, out=operands[0]), expected)


@WITH_OUT
def test_bad_out_is_left_alone(op, device):
    operands = op.samples(device, (4, 4))
    before = operands[0].clone()
    with pytest.raises(RuntimeError, match=r"overlaps `out`"):
        op.function(*operands, out=operands[0].T)
    with pytest.raises(RuntimeError, match=r"`out`.*single memory location"):
        op.function(*operands, out=before[:1].expand(4, 4))
    with pytest.raises(RuntimeError, match=r"can't be cast.*`out`"):
        op.function(*operands, out=before.long())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        op.function(*op.samples(device, (4, 4), requires_grad=True), out=before)
    with pytest.raises(TypeError, match="out"):
        op.function(*operands, out=[])
    assert torch.equal(operands[0], before)


@WITH_OUT
def test_out_has_its_version_bumped(op, device):
    saved = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True).exp()
    with torch.no_grad():
        op.function(*op.samples(device), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@each_operator
def test_bad_inputs_are_named(op, device):
    *others, last = op.samples(device)
    with pytest.raises(TypeError, match="str"):
        op.function(*others, "text")
    if others:
        with pytest.raises(
            RuntimeError, match=r"`\w+` \(4\) must match the size of tensor `\w+` \(5\)"
        ):
            op.function(*others, last.new_ones(5))
    last.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"`\w+` needs \d+ bytes of storage"):
        op.function(*others, last)


@each_operator
@pytest.mark.parametrize("layout", ["row", "halves", "transposed", "rank 12"])
def test_torch_does_none_of_the_work(op, layout, device):
    for dtype in op.dtypes:
        operands = operands_for(op, layout, dtype, device)
        assert operators_run(lambda: op.function(*operands)) == [f"add2::{op.name}"]  # noqa: B023


@each_operator
def test_gradients_to_second_order(op, device):
    operands = op.samples(device, requires_grad=True)
    assert torch.autograd.gradcheck(
        op.function, operands, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(op.function, operands, check_fwd_over_rev=True)


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x, y, op=op: op.function(*[x, y, y][: op.arity]) for op in OPERATORS),
        add2.AddFunction.apply,
        lambda x, y: add2.SigmoidFunction.apply(x),
        add2.elementwise("x * y", inputs=("x", "y")),
    ],
)
def test_an_undefined_gradient_stays_undefined(function, device):
    a, b = (torch.zeros(1, device=device, requires_grad=True) for _ in range(2))
    checkpoint(lambda u, v: u * 1, a, function(a.sqrt(), b), use_reentrant=True).backward()
    assert a.grad == 1 and b.grad is None


@pytest.mark.parametrize("residual", [torch.bfloat16, torch.float32], ids=label)
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True), (False, False)])
def test_gated_add_has_eagers_gradients(residual, needs, device):
    shapes = [(2, 700, 512), (2, 1, 512), (2, 700, 512)]
    operands = list(map(random, shapes, [residual, torch.bfloat16, torch.bfloat16], [device] * 3))
    leaves = [
        x.requires_grad_() for x, needed in zip(operands, (True, *needs), strict=True) if needed
    ]
    for grad in (
        random(shapes[0], residual, device),
        random(shapes[0][::-1], residual, device).permute(2, 1, 0),
    ):
        expected = torch.autograd.grad(operands[0] + operands[1] * operands[2], leaves, grad)
        result = add2.gated_add(*operands)
        assert all(
            map(same_bits, torch.autograd.grad(result, leaves, grad, retain_graph=True), expected)
        )
        ran = operators_run(partial(torch.autograd.grad, result, leaves, grad, retain_graph=True))
        assert ran.count("aten::mul") == (sum(needs) == 1)


@each_operator
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=label)
def test_gradients_keep_their_inputs_dtype(op, dtype, device):
    """The gradient of a sum has stride 0."""
    operands = op.samples(device)
    operands[0] = operands[0].to(dtype)
    for wanted in operands:
        leaves = [x.detach().requires_grad_(x is wanted) for x in operands]
        leaf = next(x for x in leaves if x.requires_grad)
        (actual,) = torch.autograd.grad(op.function(*leaves).sum(), leaf)
        (expected,) = torch.autograd.grad(op.reference(*leaves).sum(), leaf)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_sigmoid_over_its_whole_range(dtype, device):
    x = torch.cat(
        [torch.linspace(-800, 800, 200_001), torch.tensor([-1e30, 1e30, -torch.inf, torch.inf])]
    ).to(device, dtype)
    limits = torch.finfo(dtype)
    expected = torch.sigmoid(x.double())
    torch.testing.assert_close(
        add2.sigmoid(x).double(), expected, rtol=4 * limits.eps, atol=2 * limits.tiny
    )
    assert add2.sigmoid(x.new_tensor(torch.nan)).isnan()


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.complex64], ids=label
)
def test_sigmoid_promotes_as_torch_does(dtype, device):
    x = random((100,), dtype, device)
    torch.testing.assert_close(add2.sigmoid(x), torch.sigmoid(x))


def test_sigmoid_second_derivative_at_one(device):
    x = torch.ones((), device=device, requires_grad=True)
    (first,) = torch.autograd.grad(add2.sigmoid(x), x, create_graph=True)
    assert torch.autograd.grad(first, x)[0].item() == pytest.approx(-0.0909, abs=1e-4)


def test_gated_add_rounds_its_product(device):
    r, g, u = (random((4096,), torch.bfloat16, device) for _ in range(3))
    assert not torch.equal(add2.gated_add(r, g, u), torch.addcmul(r, g, u))
    for gate in (
        torch.tensor(1.001),
        torch.tensor(1.001, dtype=torch.bfloat16),
        torch.tensor(1001, device=device).expand(4096),
    ):
        assert same_bits(add2.gated_add(r, gate, u), r + gate * u)
    assert same_bits(add2.gated_add(r.long(), g.long(), u.long()), r.long() + g.long() * u.long())


@pytest.mark.parametrize("function", [add2.AddFunction, add2.SigmoidFunction])
def test_function_wrappers(function, device):
    op = OPERATORS[function is add2.SigmoidFunction]
    operands = op.samples(device, requires_grad=True)
    op.check(function.apply(*operands), operands)
    assert torch.autograd.gradcheck(
        function.apply, operands, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function.apply, operands)
    compiled = torch.compile(lambda *xs: function.apply(*xs), fullgraph=True, backend="aot_eager")
    assert torch.autograd.gradcheck(compiled, operands, check_undefined_grad=False)
