"""add2.fuse inside a training program: the gradients are eager's, whatever surrounds the call."""

import gc
import time
from contextlib import nullcontext

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import add2
from support import as_eager, kernels_run, run_python, vectors

pytestmark = pytest.mark.filterwarnings("error:add2")


def scaled_sum(a, b, c):
    return (a + b) * c


@pytest.mark.parametrize("clips", [False, True])
def test_no_two_gradients_share_memory(clips, device):
    def program(fuse):
        leaves, seed = vectors(device, 3, grad=True), torch.ones(64, device=device)
        for _ in range(1 if clips else 3):
            fuse(lambda a, b, c: a + scaled_sum(a, b, c))(*leaves).backward(seed)
        if clips:
            torch.nn.utils.clip_grad_norm_(leaves, 0.1)
        return seed, [x.grad for x in leaves]

    as_eager(program)


def test_gradients_from_outside_the_call_are_added_in_eagers_order(device):
    def program(fuse):
        (x,), (a, b, seed) = vectors(device, 1, True, 1000), vectors(device, 3, size=1000)
        before = x * b
        return torch.autograd.grad(fuse(lambda x: x * a + x * x)(x) + x + before, x, seed)

    as_eager(program)


class Passive(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("setting", ["inside", "backward inside", "mode", "flop counter"])
def test_a_checkpoint_may_be_recomputed_in_another_setting(setting, reentrant, device):
    from torch.utils.flop_counter import FlopCounterMode

    def program(fuse):
        leaves = vectors(device, 3, grad=True)

        def forward():
            return checkpoint(fuse(scaled_sum), *leaves, use_reentrant=reentrant).sum()

        if setting == "backward inside":
            fuse(lambda: forward().backward())()
        elif setting == "inside":
            fuse(forward)().backward()
        else:
            with Passive() if setting == "mode" else FlopCounterMode(display=False):
                loss = forward()
            loss.backward()
        return [x.grad for x in leaves]

    as_eager(program)


def through_its_address(x):
    """As a Triton kernel writes: no operator, and no new version."""
    if x.is_cuda:
        torch.as_tensor(
            type("Raw", (), {"__cuda_array_interface__": x.__cuda_array_interface__})()
        ).add_(1)
    else:
        x.numpy().__iadd__(1)


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize(
    "overwrite",
    [
        lambda x: x.add_(1),
        lambda x: x.data.mul_(2),
        lambda x: x.cumsum_(0),
        lambda x: torch._foreach_add_([x], 1),
        lambda x: torch.batch_norm(
            x.expand(2, -1) + 5, None, None, x, x.clone(), True, 0.5, 1, False
        ),
        through_its_address,
    ],
)
def test_an_input_that_is_overwritten_inside_had_its_earlier_value(overwrite, offloads, device):
    def step(x, w):
        result = (x + 1) * w
        overwrite(x)
        return result

    def program(fuse):
        (x,), (w,) = vectors(device, 1), vectors(device, 1, grad=True)
        with torch.autograd.graph.save_on_cpu() if offloads else nullcontext():
            result = fuse(step)(x, w)
        return result, x, torch.autograd.grad(result.sum(), w)

    as_eager(program)


def test_a_result_may_be_overwritten(device):
    def program(fuse):
        a, b, w = vectors(device, 3, grad=True)
        total, scaled = fuse(lambda: (total := a + b, (total + 1) * w))()
        total += scaled
        return torch.autograd.grad(total.sum(), [a, b, w])

    as_eager(program)


def test_a_residual_in_place_in_a_checkpoint(device):
    def program(fuse):
        def block(x, b, c):
            h = x * 2
            h += fuse(scaled_sum)(h, b, c)
            return h.sin()

        leaves = vectors(device, 3, grad=True)
        return torch.autograd.grad(checkpoint(block, *leaves, use_reentrant=False).sum(), leaves)

    as_eager(program)


def test_a_second_derivative_after_an_overwrite(device):
    def step(x, w, c):
        result = scaled_sum(x, w, c)
        torch.no_grad()(w.add_)(1)
        return result

    def program(fuse):
        x, w, c = vectors(device, 3, grad=True)
        (first,) = torch.autograd.grad(fuse(step)(x, w, c).sum(), c, create_graph=True)
        return first, torch.autograd.grad((first * first).sum(), [x, w])

    as_eager(program)


def test_dead_branches_have_no_gradient_and_call_no_hook(device):
    a, b, c, d = vectors(device, 4, grad=True)
    d.register_hook(pytest.fail)
    add2.fuse(lambda: (a * (b * c).detach() + a, d * c + d))()[0].sum().backward()
    assert [x.grad is None for x in (a, b, c, d)] == [False, True, True, True]


def test_an_intermediate_has_all_its_gradient(device):
    def program(fuse):
        (a, b), heard = vectors(device, 2, grad=True), []

        def function():
            middle = a * b
            middle.register_hook(heard.append)
            middle.retain_grad()
            result = middle * middle + middle
            return middle, result, torch.autograd.grad(result.sum(), middle, retain_graph=True)

        middle, result, inner = fuse(function)()
        result.sum().backward()
        return inner, middle.grad, heard, a.grad

    as_eager(program)


def test_an_inference_tensor_that_eager_would_not_save(device):
    def program(fuse):
        (constant,), (w,) = torch.inference_mode()(vectors)(device, 1), vectors(device, 1, True)
        return torch.autograd.grad(fuse(lambda: (constant + 1) * w)().sum(), w)

    as_eager(program)


def test_a_saved_intermediate_is_computed_again_unless_it_is_the_smaller(device):
    a, b, c = vectors(device, 3, grad=True)
    for function, outputs in [(lambda: (a + 1) * c, 1), (lambda: (a + b) * c, 2)]:
        assert f"in, {outputs} out" in add2.fuse(function).explain()
    result = add2.fuse(lambda: (a + 1) * c)()
    assert torch.equal(result.grad_fn._saved_self, a + 1)


def test_only_the_nodes_of_fused_calls_are_fused(device):
    a, b = vectors(device, 2, grad=True)
    add2.fuse(scaled_sum)(a, b, b)
    assert kernels_run(lambda: (a * a * a).sum().backward()) == 0
    fused = add2.fuse(lambda: a * a * a)()
    assert kernels_run(lambda: fused.sum().backward(retain_graph=True)) > 0


@pytest.mark.cuda
def test_a_backward_pass_over_two_streams():
    def program(fuse):
        a, b, c = vectors("cuda", 3, True, 1 << 22)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first = fuse(scaled_sum)(a * 1, b * 1, c * 1)
        torch.cuda.current_stream().wait_stream(side)
        return torch.autograd.grad(fuse(scaled_sum)(first, first, c).sum(), [a, b, c])

    as_eager(program)


@pytest.mark.slow
def test_a_long_loop_takes_time_in_proportion():
    @add2.fuse
    def loop(h, b, steps):
        for _ in range(steps):
            h = ((h + 1) * b).flip(0)
        return h

    def work(steps):
        start = time.process_time()
        loop(*vectors("cpu", 2, grad=True), steps).sum().backward()
        return (time.process_time() - start) / steps

    work(3)
    assert work(30_000) < 10 * work(1000)  # It would be 30 times, were it quadratic.


@pytest.mark.slow
def test_a_long_graph_is_freed():
    code = """
        import add2, torch
        step, h = add2.fuse(lambda h: h * h + h), torch.zeros(2, requires_grad=True)
        for _ in range(100_000):
            h = step(h)
        del h
        print("freed")
    """
    assert run_python(code) == "freed\n"


def alive(storages):
    return sum(not x.expired() for x in storages)


def test_a_dropped_graph_is_freed_at_once(device):
    (w,), batches = vectors(device, 1, grad=True), []

    @add2.fuse
    def epoch():
        for _ in range(50):
            (x,) = vectors(device, 1)
            batches.append(StorageWeakRef(x.untyped_storage()))
            ((x + 1) * w).sum().item()
        return alive(batches)

    gc.disable()
    try:
        assert epoch() == 1
    finally:
        gc.enable()


def test_a_running_sum_lets_go_of_its_terms(device):
    (x,), terms = vectors(device, 1), []

    @add2.fuse
    def total(result):
        for _ in range(50):
            term = x.flip(0)
            terms.append(StorageWeakRef(term.untyped_storage()))
            result = result + term
        return alive(terms), result

    assert total(x)[0] <= 3


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: (x[:, ::2][:, 1:-1] * 2).sum(),
        lambda x: x[:, :2][:-1].sum() + (x[:, :1] * 2).sum(),
        lambda x: x[:, 2:4, 1:].square().mean() + x[:, 0, ::2].abs().mean(),
    ],
)
def test_the_gradient_of_nested_slices(loss, device):
    def program(fuse):
        (x,) = vectors(device, 1, True, (4, 6, 8))
        return torch.autograd.grad(fuse(loss)(x), x)

    as_eager(program)


def test_a_sum_of_gradients_has_eagers_strides_in_dimensions_of_size_one(device):
    """They decide the memory format of chunk's gradient, and so the order of the next sum."""

    def function(x, gain):
        u, v = (x * gain).chunk(2, 1)
        return u * u + v * v

    def program(fuse):
        x, seed = (torch.randn(16, 32, 32, n, device=device).permute(0, 3, 1, 2) for n in (2, 1))
        leaves = x.requires_grad_(), *vectors(device, 1, True, (2, 1, 1))
        gradients = torch.autograd.grad(fuse(function)(*leaves), leaves, seed)
        return gradients, gradients[0].stride()

    as_eager(program)


def test_a_view_of_a_lazy_inference_tensor_cannot_be_written(device):
    def function(x):
        torch.inference_mode()(torch.mul)(x, 2)[1:].add_(1)

    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        add2.fuse(function)(*vectors(device, 1))
