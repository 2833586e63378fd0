"""With `verify=True`, fused kernels are compared with torch on the program's own data."""

import pytest
import torch
from torch.nn import functional as F

import add2
from add2 import _runtime
from support import assert_same, kernels_run, recording_everything, taking, warm_up

# No probe has this value, so only the program's own data can show the fault.
TELLING = 12345


@pytest.fixture
def faulty_kernels(monkeypatch):
    """Each generated kernel is wrong where its first input is TELLING."""

    def spoiled(source):
        return source.replace("const {\n", f"const {{\n if (x0 == {TELLING}) x0 = 1;\n", 1)

    for name in ("for_cpu", "for_cuda"):
        real = getattr(_runtime, name)
        monkeypatch.setattr(_runtime, name, lambda x, *rest, real=real: real(spoiled(x), *rest))
    with recording_everything(inexact=False):
        yield


def computed(x):
    return x * 3 + 1


def written(x):
    return x.mul_(3).add_(1)


@pytest.mark.parametrize("function", [computed, written])
def test_a_differing_bit_stops_the_program_at_the_users_line(function, device, faulty_kernels):
    fused, line = add2.fuse(function), function.__code__.co_firstlineno + 1
    with add2.enabled(device, verify=True):
        assert kernels_run(lambda: fused(torch.ones(99, device=device))) == 1
        assert_same(*(f(torch.arange(99.0, device=device)) for f in (fused, function)))
        with pytest.raises(RuntimeError, match=rf"mul_?, add_? .* at test_own_data.py:{line}"):
            fused(torch.full((99,), float(TELLING), device=device))


@pytest.mark.cuda
def test_an_optimizers_step_is_compared(faulty_kernels):
    weight = torch.ones(99, device="cuda")
    weight.grad = torch.ones_like(weight)
    optimizer = add2.fuse(torch.optim.SGD([weight], 0.1, weight_decay=0.1))
    with add2.enabled(verify=True):
        assert kernels_run(optimizer.step) == 1
        weight.fill_(TELLING), weight.grad.fill_(TELLING)
        with pytest.raises(RuntimeError, match=r"_foreach_add.* at test_own_data.py"):
            optimizer.step()


def normalised(x, weight, mean, variance):
    return F.dropout(F.batch_norm(x, mean, variance, weight, weight, training=True).relu(), 0.1)


@pytest.mark.cuda
def test_a_verified_step_keeps_its_statistics_and_its_random_numbers():
    def history(fuse):
        torch.manual_seed(0)
        x = torch.randn(8, 32, 16, 16, device="cuda").bfloat16().requires_grad_()
        weight, mean, variance = (torch.rand(32, device="cuda") for _ in range(3))
        results = [fuse(normalised)(x, weight, mean, variance) for _ in range(6)]
        return *results, *torch.autograd.grad(results, x, [x.detach()] * 6), mean, variance

    expected = history(lambda function: function)
    with taking("cuda", verify=True):
        assert kernels_run(lambda: history(add2.fuse)) > 12
        for pair in zip(history(add2.fuse), expected, strict=True):
            assert_same(*pair)


@pytest.mark.cuda
def test_an_operator_that_has_kernels_of_its_own_is_compared_as_a_whole(faulty_kernels):
    fused, x = add2.fuse(lambda x: x.sum(0)), torch.randn(4096, 64, device="cuda")
    with taking("cuda", verify=True):
        warm_up(lambda: fused(x))
        x[7, 7] = TELLING
        with pytest.raises(RuntimeError, match=r"kernels for sum .* at test_own_data.py"):
            fused(x)
