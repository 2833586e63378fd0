"""What `print(add2.stats())` tells a user."""

import re

import pytest
import torch
from torch import nn

import add2
from support import run_python, warm_up


class Gate(nn.Module):
    def forward(self, x):
        return (x * x + x).cumsum(0)


def summary(work, times):
    warm_up(work)
    add2.stats(reset=True)
    for _ in range(times):
        work()
    return " ".join(str(add2.stats(reset=True)).split())


def test_kernels_traffic_and_what_was_left(device):
    function, x = add2.fuse(Gate().forward), torch.ones(1000, device=device)
    said = summary(lambda: function(x), times=5)
    assert "Kernels 5, where eager mode launches 10 Memory" in said
    # The kernel reads and writes 4 kB once each.
    assert re.search(r"Memory traffic 40.0 kB, where eager mode moves 1\d\d.0 kB", said)
    line = Gate.forward.__code__.co_firstlineno + 1
    assert f"Left to torch cumsum (5 calls, e.g. at test_summary.py:{line}): add2 has no" in said
    assert str(add2.stats()) == "What add2 did:\nnothing yet"


def test_one_large_call_among_small_ones_is_found():
    small, large = torch.ones(64), torch.ones(10_000)

    @add2.fuse
    def step():
        for i in range(16):
            (large if i == 9 else small[:2]).cumsum(0)
        small.flip(0)

    assert "Left to torch cumsum (320 calls" in summary(step, times=20)


def test_fused_kernels_that_were_verified_are_counted(device):
    function, x = add2.fuse(Gate().forward), torch.ones(1000, device=device)
    with add2.enabled(device, verify=True):
        assert "Verified nothing, because" in summary(lambda: None, times=1)
        assert "Verified 3 comparisons with torch passed" in summary(lambda: function(x), times=3)


def test_models_and_optimizers_are_named(device):
    model = add2.fuse(nn.Sequential(nn.Linear(4, 4, device=device), Gate()))
    optimizer = add2.fuse(torch.optim.SGD(model.parameters()))

    def step():
        for _ in range(2):
            model(torch.ones(4, device=device)).sum().backward()
        optimizer.step()

    assert "Models Sequential (6 calls) Optimizers SGD (3 steps)" in summary(step, times=3)


@pytest.mark.cuda
@pytest.mark.parametrize("is_host_bound", [True, False])
def test_replay_is_advised_only_if_the_gpu_waits(is_host_bound):
    said = run_python(f"""
        import time, torch, add2
        class Model(torch.nn.Module):
            def forward(self, x):
                time.sleep(0.05) if {is_host_bound} else torch.cuda._sleep(10**8)
                return x
        model, x = add2.fuse(Model()), torch.ones(1, device="cuda")
        for _ in range(12):
            model(x)
        print(add2.stats())
    """)
    assert ("Try --replay" in said) == is_host_bound
