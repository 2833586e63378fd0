"""Fused random numbers are torch's very numbers, and leave the generator where torch leaves it."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import add2
from support import random
from training_support import (
    BF16,
    DTYPES,
    FP16,
    FP32,
    assert_as_eager,
    assert_fused,
    assert_steps_as_eager,
    case_id,
    kernels_that_ran,
    logged,
    normal,
    resident_threads,
    taking_small_calls,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("error:add2")

DROPOUT = "native_dropout native_dropout_backward"
UNIFORM, NORMAL = "uniform|rand|rand_like", "normal|randn|randn_like"


def dropped(x, p=0.1):
    return F.dropout(x, p) * 2


def residual(x, bias, skip):
    return skip + F.dropout(x + bias, 0.1)


def residual_inputs(shape, dtype, device="cuda"):
    return [normal(x, dtype, device, grad=True) for x in (shape, shape[-1:], shape)]


def drop_path(x):
    """Stochastic depth, as timm spells it."""
    keep = x.new_empty(x.size(0), *[1] * (x.dim() - 1)).bernoulli_(0.8)
    return x + x * keep.div_(0.8)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "width"),
    [(BF16, 8), (BF16, 4), (BF16, 2), (BF16, 1), (FP16, 8), (FP32, 4), (FP32, 2), (FP32, 1)],
    ids=case_id,
)
def test_dropout_at_each_vector_width(dtype, width):
    """torch takes the widest vector that divides the size, and its grid stops growing when the GPU
    is full. It then goes round again after `width` elements a thread, and counts rounds of four."""
    threads = resident_threads("cuda")
    edges = sorted({256, threads, 4 * threads, width * threads, 9 * threads})
    for size in (edge + side for edge in edges for side in (-width, width)):
        assert_as_eager(dropped, [normal(size, dtype, grad=True)], DROPOUT)
    if width * dtype.itemsize == 16:
        assert_as_eager(dropped, [normal(width * threads, dtype, grad=True)], DROPOUT)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("offset 1", BF16),
        ("offset 2", FP16),
        ("offset 4", BF16),
        ("offset 2", FP32),
        ("padded 8", BF16),
        ("padded 3", FP32),
        ("channels last", BF16),
        ("transposed", FP32),
    ],
    ids=case_id,
)
def test_dropout_follows_the_address_and_the_order_in_memory(layout, dtype):
    """A tensor with an offset or with gaps is left to torch."""
    fused = DROPOUT if layout in ("channels last", "transposed") else "native_dropout_backward"
    for shape in ((3, 8, 5, 16), (9, 40, 61, 64)):
        assert_as_eager(dropped, [normal(shape, dtype, layout=layout, grad=True)], fused)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:], lambda x: x[:, 2:], lambda x: x.T, lambda x: x[:1].expand(64, -1)],
    ids=["misaligned", "gaps", "transposed", "expanded"],
)
def test_dropout_of_a_view_of_an_intermediate(view):
    """The intermediate is never stored, but eager's address for it decides the vector width."""
    x = normal((401, 1026), BF16, grad=True)
    assert_as_eager(lambda x: dropped(view(x * 3)), [x], "native_dropout_backward")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=case_id)
def test_dropout_with_special_values_at_several_rates(dtype):
    """A dropped infinity is NaN. At 0.04, 0.09 and 0.15 the two passes have different scales."""
    x = random((67, 128), dtype, "cuda", special=True).requires_grad_()
    for p in (0.04, 0.09, 0.15, 0.5, 0.999, 1e-9):
        assert_as_eager(dropped, [x, p], DROPOUT)


@pytest.mark.parametrize(("p", "training"), [(0.0, True), (1.0, True), (0.3, False), (0.3, True)])
def test_dropout_at_its_extremes(p, training, device):
    def function(x):
        return F.dropout(x, p, training), *torch.native_dropout(x, p, training)

    for shape in ((5, 16), (0, 16), ()):
        assert_as_eager(function, [normal(shape, FP32, device, grad=True)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch.dropout(x, 1.5, True), "between 0 and 1"),
        (lambda x: x.bernoulli_(-0.1), r"p to be in \[0, 1\]"),
        (lambda x: x.uniform_(2, 1), "from=2"),
        (lambda x: x.normal_(0, -1), "std >= 0"),
    ],
)
def test_a_bad_parameter_raises_torchs_error(call, message, device):
    with taking_small_calls(), pytest.raises(RuntimeError, match=message):
        add2.fuse(lambda x: call(x * 2) + 1)(normal(64, FP32, device))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=case_id)
def test_bias_dropout_and_residual_sum_are_one_kernel(dtype):
    inputs = residual_inputs((3, 700, 768), dtype)
    log = assert_as_eager(residual, inputs, f"{DROPOUT} sum")
    forward = [x for x in kernels_that_ran(log) if "native_dropout" in x.operators]
    assert (forward[0].inputs, forward[0].outputs) == (3, 1), forward[0].operators


@pytest.mark.cuda
def test_dropout_stores_no_mask():
    function, inputs = add2.fuse(residual), residual_inputs((4096, 1024), BF16)
    for _ in range(3):
        with_gradients(function, inputs)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    output, log = logged(lambda: function(*inputs))
    assert_fused(log, "native_dropout")
    extra = torch.cuda.max_memory_allocated() - before - output.nbytes
    assert extra < output.numel() // 2, f"{extra} bytes, where a mask has {output.numel()}"


FILLS = {
    "rand": (lambda x: x + torch.rand(x.shape, dtype=x.dtype, device=x.device), UNIFORM),
    # In 16 bits many values round to the upper bound, which torch replaces with the lower one.
    "uniform_": (lambda x: x + torch.empty_like(x).uniform_(-0.3, 1.7), UNIFORM),
    "randn_like": (lambda x: x + torch.randn_like(x), NORMAL),
    "normal_": (lambda x: x + torch.empty_like(x).normal_(0.3, 1.7), NORMAL),
    "bernoulli_": (lambda x: x * torch.empty_like(x).bernoulli_(0.3), "bernoulli"),
}


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=case_id)
@pytest.mark.parametrize("name", FILLS)
def test_each_distribution(name, dtype):
    """A thread uses its second number once the GPU is full, and draws again after its fourth."""
    (function, fused), threads = FILLS[name], resident_threads("cuda")
    for size in (255, threads, threads + 1, 4 * threads, 4 * threads + 1, 9 * threads - 3):
        assert_as_eager(function, [normal(size, dtype)], fused)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["channels last", "offset 1", "padded 3"])
def test_a_fill_of_the_callers_tensor(layout):
    def function(x):
        return x.normal_() * 2, torch.rand_like(x) + x

    assert_as_eager(function, [normal((7, 24, 45, 47), BF16, layout=layout)], UNIFORM)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (drop_path, "bernoulli"),
        (lambda x: F.dropout(x * 2, 0.2, inplace=True) + x, "bernoulli"),
        (lambda x: F.dropout2d(x, 0.2) + x, "bernoulli"),
        (lambda x: F.alpha_dropout(x, 0.2, training=True), "bernoulli"),
        (lambda x: x * (torch.rand(x.size(0), 1, 1, 1, device=x.device) + 0.8).floor(), UNIFORM),
    ],
    ids=["drop-path", "in place", "by channel", "alpha", "drop-path by rand"],
)
def test_other_kinds_of_dropout(function, fused):
    assert_as_eager(function, [normal((33, 16, 7, 8), BF16, grad=True)], fused)


def test_draws_keep_the_order_of_their_lines(device):
    """Some draws are torch's, one is never used, and the fused ones are used in reverse order."""

    def function(x):
        first = F.dropout(x, 0.3)
        torch.rand_like(x)
        order = torch.randperm(x.size(0), device=x.device)
        second = torch.randn_like(x)
        coins = torch.bernoulli(x.detach().sigmoid())
        third = F.dropout(x, 0.3)
        return (third + second) * coins, order, first * 2, torch.empty_like(x).exponential_()

    assert_as_eager(function, [normal((301, 40), FP32, device, grad=True)], DROPOUT)


def test_the_generator_is_read_and_reset_inside_a_call(device):
    generators = torch if device == "cpu" else torch.cuda

    def function(x):
        first = F.dropout(x, 0.3)
        state = generators.get_rng_state()
        second = F.dropout(x, 0.3)
        generators.set_rng_state(state)
        third = F.dropout(x, 0.3)
        torch.manual_seed(2**63 + 5)  # Both halves of Philox's key matter.
        return first + x, second + x, third + x, F.dropout(x, 0.3) + x, state

    assert_as_eager(function, [normal((30, 40), FP32, device, grad=True)], DROPOUT)


@pytest.mark.cuda
def test_an_offset_that_carries_into_the_counters_second_word():
    def function(x):
        torch.cuda.default_generators[x.device.index].set_offset(2**34 - 4)
        return dropped(x) + torch.randn_like(x)

    x = normal(16 * resident_threads("cuda"), BF16, grad=True)
    assert_as_eager(function, [x], f"{DROPOUT} {NORMAL}")


def test_a_users_generator(device):
    x = normal((700, 431), FP32, device)

    def program(fuse):
        generator = torch.Generator(device).manual_seed(7)

        @fuse
        def noisy(x):
            noise = torch.randn(x.shape, device=device, generator=generator)
            keep = torch.empty_like(x).bernoulli_(0.7, generator=generator)
            return F.dropout(x + noise, 0.1) * keep

        return lambda: {"output": noisy(x), "the user's generator": generator.get_state()}

    assert_steps_as_eager(program, device, f"{NORMAL} bernoulli native_dropout")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fuses", ["around", "inside"])
def test_a_checkpoint_draws_the_same_numbers_again(fuses, reentrant, device):
    def block(x):
        return drop_path(F.dropout(x * 2, 0.2) * x)

    def program(fuse):
        x, inner = normal((33, 64), FP32, device, grad=True), fuse(block)

        def network(x):
            part = inner if fuses == "inside" else block
            return dropped(checkpoint(part, x, use_reentrant=reentrant))

        form = fuse(network) if fuses == "around" else network

        def step():
            output = form(x)
            output.backward(torch.randn_like(output))  # A reentrant one refuses autograd.grad.
            return {"output": output, "gradient": x.grad}

        return step

    assert_steps_as_eager(program, device, "native_dropout")


def test_each_backward_pass_finds_its_own_mask(device):
    """The second forward pass and a new seed both come between the first and its gradients."""

    def program(fuse):
        x, form = normal((33, 64), FP32, device, grad=True), fuse(dropped)

        def step():
            first, second = form(x), form(x)
            torch.manual_seed(9)
            seed = torch.randn_like(x)
            ends = first, second, first
            return {"gradient": [torch.autograd.grad(y, x, seed, retain_graph=True) for y in ends]}

        return step

    assert_steps_as_eager(program, device, DROPOUT)


@pytest.mark.cuda
@pytest.mark.parametrize("has_own_generator", [False, True])
@pytest.mark.parametrize("rows", [8, 3000])
def test_each_replay_of_a_graph_draws_new_numbers(rows, has_own_generator):
    inputs = residual_inputs((rows, 768), BF16)

    def program(fuse):
        generator = torch.Generator("cuda").manual_seed(7)
        source = generator if has_own_generator else None

        @fuse
        def function(x, bias, skip):
            noise = torch.empty_like(x).normal_(generator=source)
            return drop_path(residual(x + noise, bias, skip))

        def work():
            # New leaves, since autograd ties a leaf to the stream of its first use.
            return with_gradients(function, [x.detach().requires_grad_() for x in inputs])

        for _ in range(3):  # A kernel cannot be checked during a capture.
            work()

        def step():
            graph = torch.cuda.CUDAGraph()
            graph.register_generator_state(generator)
            with torch.cuda.graph(graph):
                results = work()
            graph.replay()
            first, between = results["output"][0].detach().clone(), torch.rand(5, device="cuda")
            graph.replay()
            torch.cuda.synchronize()
            assert not torch.equal(first, results["output"][0]), "Two replays drew alike."
            return {**results, "first": first, "between": between, "own": generator.get_state()}

        return step

    assert_steps_as_eager(program, "cuda", f"{DROPOUT} {NORMAL}", calls=2)
