"""add2.enable(): the mechanism, and that it changes no bit."""

import random
import warnings

import pytest
import torch

import add2
import fuzz
import support
from support import assert_same, run_python

FORMS = ("add.Tensor", "add_.Tensor", "add.out")


def is_on(device):
    """Whether the dispatcher's table holds our kernel, which must be so for all forms or none."""
    tables = (torch._C._dispatch_dump(f"aten::{form}").splitlines() for form in FORMS)
    (answer,) = {
        any(line.startswith(f"{device.upper()}:") and "override.cpp" in line for line in table)
        for table in tables
    }
    return answer


@pytest.mark.filterwarnings("error")
def test_calls_repeat_nest_and_restore(device, capfd):
    add2.disable(device)
    with add2.enabled(device):
        with add2.enabled(torch.device(device)):
            add2.enable(device)
        assert is_on(device)
    assert not is_on(device)

    add2.enable(device)
    add2.enable(device)
    with add2.enabled(device):
        pass
    assert is_on(device)
    add2.disable(device)
    assert not is_on(device)

    with pytest.raises(KeyError), add2.enabled(device):
        raise KeyError
    assert not is_on(device)
    assert capfd.readouterr().err == ""


def test_other_devices_are_refused():
    with pytest.raises(ValueError, match="`device`"):
        add2.enable("meta")


def test_exit_while_enabled():
    assert (
        run_python(
            "import add2, torch; add2.enable(); add2.enable('cpu'); print(torch.ones(1) + 1)"
        )
        == "tensor([2.])\n"
    )


def test_our_kernel_is_what_runs_on_the_cpu():
    """torch's own would make a cast copy."""
    a, b = torch.ones(3), torch.ones(3, dtype=torch.bfloat16)
    assert "aten::to" in support.operators_run(lambda: a + b)
    with add2.enabled("cpu"):
        assert support.operators_run(lambda: a + b) == ["aten::add"]


@pytest.mark.cuda
def test_our_kernel_is_what_runs_inside_a_convolution():
    convolution, x = (
        torch.nn.Conv2d(3, 8, 3, device="cuda"),
        torch.randn(2, 3, 16, 16, device="cuda"),
    )
    with add2.enabled(), torch.profiler.profile() as profile:
        convolution(x)
        torch.cuda.synchronize()
    assert any("add2::cuda::kernel" in event.name for event in profile.events())


def test_random_calls_are_unchanged(device, monkeypatch):
    def switched_on(function):
        return add2.enabled(device)(function)

    monkeypatch.setattr(add2, "add", switched_on(torch.add))
    monkeypatch.setattr(add2, "add_", switched_on(torch.Tensor.add_))
    rng = random.Random(3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert sum(fuzz.check_case(rng, device) for _ in range(2000)) > 1000


def test_rounding_versions_and_errors_are_torchs(device):
    def behaviour():
        torch.manual_seed(0)
        a, b = (support.random((1000,), torch.bfloat16, device) for _ in range(2))
        results = [torch.add(a, b, alpha=1.001), a + 1.001, a.add_(b), torch.add(a, b, out=b)]
        with pytest.raises(RuntimeError) as error:
            a + b[:3]
        return results, (a._version, b._version, str(error.value))

    expected, expected_facts = behaviour()
    with add2.enabled(device):
        actual, facts = behaviour()
    assert facts == expected_facts
    assert all(map(support.same_bits, actual, expected))


def test_a_model_trains_to_the_same_bits(device):
    def train():
        torch.manual_seed(0)
        with torch.device(device):
            convolution, block = (
                torch.nn.Conv1d(4, 4, 1),
                torch.nn.TransformerEncoderLayer(16, 2, 32),
            )
            model, x = torch.nn.Sequential(convolution, block), torch.randn(8, 4, 16)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        for _ in range(3):
            with torch.autocast(device, torch.bfloat16):
                (model(x) + x).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = train()
        with add2.enabled(device):
            actual = train()
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)
