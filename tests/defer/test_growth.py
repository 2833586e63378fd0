"""What add2.fuse costs grows with a program as eager's cost does."""

import itertools
import time

import pytest
import torch
from torch import nn

import add2
from add2 import _runtime
from support import as_eager, kernels_run, operators_run, recording_everything, vectors

pytestmark = pytest.mark.filterwarnings("error:add2")


def as_a_model(function):
    """A model waits for no kernel on the CPU."""
    module = nn.Module()
    module.forward = function
    return add2.fuse(module)


def rows_one_by_one(n):
    def function(x):
        out = x * 0
        for i in range(n):
            out[i] = x[i] * 2 + 1

    as_a_model(function)(torch.ones(n, 4))


def buffers_written_and_stacked(n):
    def function(x):
        return [torch.stack([torch.empty_like(x).copy_(x * 2), x]) for _ in range(n)]

    as_a_model(function)(torch.ones(4))


def results_of_one_input(n):
    as_a_model(lambda x: [x * i + 1 for i in range(n)])(torch.ones(4))


def readers_of_a_write(n):
    as_a_model(lambda x: ([x * i + 1 for i in range(n)], x.add_(1)))(torch.ones(4))


def graphs_that_share_an_input(n):
    x, w = torch.ones(4), torch.ones(4, requires_grad=True)
    model = as_a_model(lambda: (x + 1) * w)
    return [model() for _ in range(n)], x.add_(1)


def unfused_inner_gradients(n):
    x = torch.ones(4, requires_grad=True)
    as_a_model(lambda: x * x + x)()
    for _ in range(n):
        x = x - 0.01 * torch.autograd.grad((x * x).sum(), x, create_graph=True)[0]


def pairwise_sum(n):
    def function(x):
        terms = [row * 2 for row in x]
        while len(terms) > 1:
            terms = [sum(terms[i : i + 2]) for i in range(0, len(terms), 2)]
        return terms

    as_a_model(function)(torch.ones(n, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        pairwise_sum,
        rows_one_by_one,
        buffers_written_and_stacked,
        results_of_one_input,
        readers_of_a_write,
        graphs_that_share_an_input,
        unfused_inner_gradients,
    ],
)
def test_time_grows_in_proportion(work):
    def time_for_each(n):
        start = time.process_time()
        work(n)
        return (time.process_time() - start) / n

    with recording_everything():
        work(10)
        assert time_for_each(6000) < 7 * time_for_each(200)  # Quadratic growth would make it 30.


def test_a_loop_lets_go_of_the_noise_that_it_adds(device):
    def function(x):
        for _ in range(60):
            x = x + 0.1 * torch.rand_like(x)
        return x

    ran = add2._C.fuse_log(lambda: as_a_model(function)(*vectors(device, 1)))
    # A GPU fuses the noise too, and may store a term or two wherever it splits the chain.
    assert max(x.inputs for x in ran.kernels) <= (3 if device == "cpu" else 6)


def test_a_loop_that_checks_its_state_does_not_recompute_its_history(device):
    def function(x):
        for _ in range(120):
            x = x * 0.99
            assert (x * x).sum() > 0
        return x

    as_eager(lambda fuse: fuse(function)(*vectors(device, 1)))
    ran = add2._C.fuse_log(lambda: add2.fuse(function)(*vectors(device, 1)))
    assert 0 < max(len(x.operators) for x in ran.kernels) <= 12


def slices_saved_by_many_calls(fuse):
    weight = torch.ones(1, requires_grad=True)
    model = fuse(lambda frames: ((frames[::4] * 2 - 1) * weight).sum())
    sum(model(torch.randn(1 << 16)) for _ in range(30)).backward()


def slices_kept_in_one_call(fuse):
    def function():
        frames = [torch.randn(1 << 16) for _ in range(80)]
        slices = [x[::4].clone() for x in frames]
        torch.randperm(4)
        del frames
        return slices, [torch.randn(1 << 16) for _ in range(80)]

    fuse(function)()


def a_row_written_to_a_buffer(fuse):
    def function(x):
        out = x.new_empty(1, 512)
        out[0] = x.cumsum(0)[-1]
        return out, x * 2

    fuse(function)(torch.ones(512, 512))


@pytest.mark.parametrize(
    "program", [slices_saved_by_many_calls, slices_kept_in_one_call, a_row_written_to_a_buffer]
)
def test_a_function_of_a_slice_lets_go_of_an_input_that_the_program_has_dropped(program):
    def peak_bytes(fuse):
        with torch.profiler.profile(profile_memory=True) as profile:
            program(fuse)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda x: x.start_ns())
        return max(itertools.accumulate(x.nbytes() for x in events if x.name() == "[memory]"))

    assert peak_bytes(as_a_model) < 1.2 * peak_bytes(lambda function: function)


def test_the_gradients_of_many_slices_are_not_all_kept_at_once(device):
    def program(fuse):
        (w,) = vectors(device, 1, True, (64, 1 << 12))
        return torch.autograd.grad(fuse(lambda: sum((w[i] * 2).sum() for i in range(64)))(), w)

    with recording_everything():
        as_eager(program)
        left = add2._C.fuse_log(lambda: program(add2.fuse)).left
    assert [x.name for x in left].count("select_backward") <= 2


def test_a_models_backward_pass_waits_for_no_compiler_on_the_cpu(monkeypatch):
    monkeypatch.setattr(_runtime, "start", lambda *_: pytest.fail("compiled"))
    with recording_everything(inexact=False):
        as_a_model(lambda x: x * x * x)(*vectors("cpu", 1, grad=True)).sum().backward()


def jacobi(p, b):
    for _ in range(3):
        q = p.clone()
        p[1:-1, 1:-1] = (q[1:-1, 2:] + q[1:-1, :-2] + q[2:, 1:-1] + q[:-2, 1:-1]) / 4 - b[
            1:-1, 1:-1
        ]
        p[0] = p[1]
    return p


def smoothed_in_place(p, b):
    p[1:-1] = (p[2:] + p[:-2]) * 0.5 + b[1:-1]
    return p


@pytest.mark.parametrize(("stencil", "kernels"), [(jacobi, 3), (smoothed_in_place, 1)])
def test_overlapping_slices_fuse(stencil, kernels, device):
    as_eager(lambda fuse: fuse(stencil)(*vectors(device, 2, size=(33, 40))))
    assert kernels_run(lambda: add2.fuse(stencil)(*vectors(device, 2, size=(33, 40)))) == kernels


def test_an_operator_that_never_gains_is_soon_left_to_torch_and_may_gain_again(device):
    def function(x):
        for _ in range(30):
            x = x * 2
            x = x + 1 if joins else x
            x = x.flip(0)
        return x

    def deferred():
        """The profiler sees a deferred operator again when torch runs it."""
        return operators_run(lambda: fused(x)).count("aten::mul") - 30

    fused, (x,), joins = add2.fuse(function), vectors(device, 1), False
    counts = [deferred() for _ in range(5)]
    assert counts[0] == 30 and counts[-1] <= 12
    joins = True
    assert [kernels_run(lambda: fused(x)) for _ in range(3)] == [30] * 3
