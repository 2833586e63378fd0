"""A fused optimizer has eager's weights and state, and reads and writes each tensor once."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim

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
    described,
    kernels_that_ran,
    logged,
    normal,
    spoil,
    taking_small_calls,
)

pytestmark = pytest.mark.filterwarnings("error:add2")

ADAM = "lerp addcmul sqrt addcdiv"
SHAPES = [(5,), (3, 700), (4099,), (), (16, 8, 3, 3)]
STEPS = 7  # RAdam changes its formula at the sixth.


def parameters(device, dtype=FP32, shapes=SHAPES):
    return [nn.Parameter(normal(shape, dtype, device)) for shape in shapes]


def weights_of(optimizer):
    return [x for group in optimizer.param_groups for x in group["params"]]


def draw_gradients(weights, step=0):
    for x in weights:
        x.grad = torch.randn_like(x)


def state_of(optimizer):
    """Gradients are included, since some options make the optimizer write to them."""
    weights = weights_of(optimizer)
    return {"weight": weights, "gradient": [x.grad for x in weights], **optimizer.state_dict()}


def assert_optimizes_as_eager(make, device, fused="", gradients=draw_gradients):
    """`gradients(weights, step)` sets them before each step of the optimizer `make()`."""

    def program(fuse):
        optimizer, numbers = fuse(make()), iter(range(STEPS))

        def step():
            gradients(weights_of(optimizer), next(numbers))
            optimizer.step()
            for group in optimizer.param_groups:  # No kernel may keep an old learning rate.
                group["lr"] *= 0.9
            return state_of(optimizer)

        return step

    return assert_steps_as_eager(program, device, fused, STEPS)


def assert_no_list_was_left(log):
    # The step counts are on the CPU, where torch increments them. So are NAdam's products.
    left = {x.name for x in log.left if x.name.startswith("_foreach")}
    left -= {"_foreach_add_", "_foreach_mul_"}
    assert not left, f"Not fused: {sorted(left)}. {described(log)}"


DECAY, ASCENT = {"weight_decay": 0.1}, {"weight_decay": 0.1, "maximize": True}
OPTIMIZERS = [
    ("SGD", DECAY, "add"),
    ("SGD", {"momentum": 0.9}, "mul add"),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, **ASCENT}, "mul add"),
    ("SGD", {"momentum": 0.9, "nesterov": True}, "mul add"),
    ("SGD", {"momentum": 0.9, "nesterov": True, **DECAY}, "mul add"),
    ("Adam", {}, ADAM),
    ("Adam", {"amsgrad": True, **ASCENT}, f"{ADAM} maximum"),
    ("Adam", {"betas": (0.3, 0.95), "eps": 1e-3}, ADAM),  # lerp has two formulas, split at 0.5.
    ("AdamW", {}, ADAM),
    ("AdamW", {"amsgrad": True, **ASCENT}, f"{ADAM} maximum"),
    ("RMSprop", {}, "addcmul sqrt addcdiv"),
    ("RMSprop", {"centered": True, "momentum": 0.9, **ASCENT}, ADAM),
    ("Adagrad", {}, "addcmul sqrt addcdiv"),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, **ASCENT}, "sqrt addcdiv"),
    ("Adadelta", {}, "addcmul sqrt div"),
    ("Adadelta", {"rho": 0.5, **ASCENT}, "addcmul sqrt div"),
    ("Adamax", {}, "lerp maximum addcdiv"),
    ("Adamax", ASCENT, "lerp maximum addcdiv"),
    ("NAdam", {}, ADAM),
    ("NAdam", {"decoupled_weight_decay": True, **ASCENT}, ADAM),
    ("RAdam", {}, "lerp addcmul sqrt"),
    ("RAdam", {"decoupled_weight_decay": True, **ASCENT}, "lerp addcmul sqrt"),
]
# These also make calls on single tensors, or keep their step counts on the GPU.
IRREGULAR = [
    ("ASGD", {"t0": 2}, "add|addcmul"),
    ("ASGD", ASCENT, "add|addcmul"),
    ("Rprop", {}, "mul"),
    ("Rprop", {"maximize": True, "etas": (0.4, 1.3)}, "mul"),
    ("Adafactor", {"foreach": True, **ASCENT}, ""),
    ("Adafactor", {}, ""),
    ("AdamW", {"capturable": True}, "lerp addcmul"),
    ("NAdam", {"capturable": True}, "lerp addcmul"),
    ("AdamW", {"foreach": False}, ""),
    ("AdamW", {"fused": True}, ""),
    ("SGD", {"fused": True, "momentum": 0.9}, ""),
]


def ids_of(cases):
    return ["-".join([name, *options]) for name, options, _ in cases]


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "options", "fused"), OPTIMIZERS, ids=ids_of(OPTIMIZERS))
def test_each_optimizer(name, options, fused):
    def make():
        # Only float32 shows a wrong contraction, and only 16 bits show a missing rounding.
        groups = [{"params": parameters("cuda", dtype)} for dtype in (FP32, BF16)]
        return getattr(optim, name)(groups, lr=0.05, **options)

    assert_no_list_was_left(assert_optimizes_as_eager(make, "cuda", fused))


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "options", "fused"), IRREGULAR, ids=ids_of(IRREGULAR))
def test_each_irregular_optimizer(name, options, fused):
    def make():
        return getattr(optim, name)(parameters("cuda", shapes=SHAPES[:3]), lr=0.05, **options)

    assert_optimizes_as_eager(make, "cuda", fused)


@pytest.mark.cuda
def test_muon():
    shapes = [(16, 24), (40, 8)]
    assert_optimizes_as_eager(lambda: optim.Muon(parameters("cuda", shapes=shapes)), "cuda")


@pytest.mark.cuda
def test_a_learning_rate_on_the_gpu():
    def make():
        rate = torch.tensor(0.05, device="cuda")
        return optim.AdamW(parameters("cuda"), rate, capturable=True, foreach=True)

    assert_optimizes_as_eager(make, "cuda", "lerp addcmul")


@pytest.mark.parametrize("name", ["SparseAdam", "SGD", "Adagrad"])
def test_sparse_gradients(name, device):
    def program(fuse):
        table = nn.Embedding(50, 8, sparse=True, device=device)
        optimizer = fuse(getattr(optim, name)(table.parameters(), lr=0.05))

        def step():
            optimizer.zero_grad()
            table(torch.randperm(50, device=device)[:20]).pow(2).sum().backward()
            optimizer.step()
            return {"weight": table.weight, **optimizer.state_dict()}

        return step

    assert_steps_as_eager(program, device)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "options", "fused"), [("AdamW", {}, ADAM), ("SGD", {"momentum": 0.9}, "mul add")]
)
def test_each_group_is_one_kernel(name, options, fused):
    def make():
        settings = {}, {"lr": 0.2, "weight_decay": 0}, {"weight_decay": 0.3}
        groups = [{"params": parameters("cuda"), **x} for x in settings]
        return getattr(optim, name)(groups, lr=0.05, **options)

    log = assert_optimizes_as_eager(make, "cuda", fused)
    assert len(kernels_that_ran(log)) == 3, described(log)


def test_mixed_dtypes_and_devices_in_one_group(device):
    def make():
        dtypes = [*DTYPES, torch.float64, torch.complex64]
        weights = [x for dtype in dtypes for x in parameters(device, dtype, SHAPES[:3])]
        return optim.AdamW([*weights[::2], *parameters("cpu"), *weights[1::2]], foreach=True)

    assert_optimizes_as_eager(make, device, ADAM)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=case_id)
def test_more_tensors_than_a_launch_takes_and_sizes_around_a_chunk(dtype):
    sizes = [*range(1, 330), 65_535, 65_536, 65_537, 3_000_001]
    log = assert_optimizes_as_eager(
        lambda: optim.AdamW(parameters("cuda", dtype, sizes), 0.05), "cuda", ADAM
    )
    assert_no_list_was_left(log)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [FP32, FP16], ids=case_id)
def test_special_gradients(dtype):
    def gradients(weights, step):
        for x in weights:  # The rows span so many magnitudes that squares underflow and overflow.
            scales = torch.logspace(-44, 30, x.size(0), device="cuda")[:, None]
            x.grad = spoil((torch.randn_like(x) * scales).to(dtype), 1)

    def make():
        return optim.AdamW(parameters("cuda", dtype, [(75, 40), (300, 9)]), amsgrad=True)

    assert_optimizes_as_eager(make, "cuda", ADAM, gradients)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        ("channels last", ADAM),
        ("offset 1", ADAM),
        ("empty", ""),
        # One such tensor sends torch's whole list down its slow path, which divides differently.
        ("padded 3", ""),
        ("gradient in another layout", ""),
    ],
)
def test_one_unusual_parameter(kind, fused):
    def make():
        shape = (0 if kind == "empty" else 16, 8, 5, 5)
        layout = "contiguous" if kind in ("empty", "gradient in another layout") else kind
        return optim.AdamW([*parameters("cuda"), nn.Parameter(normal(shape, FP32, layout=layout))])

    def gradients(weights, step):
        draw_gradients(weights)
        if kind == "gradient in another layout":
            weights[-1].grad = normal(weights[-1].shape, FP32, layout="channels last")

    assert_optimizes_as_eager(make, "cuda", fused, gradients)


def test_parameters_whose_step_counts_differ(device):
    def gradients(weights, step):
        draw_gradients(weights)
        for i, x in enumerate(weights):
            if step < i or (step, i) == (2, 0):
                x.grad = None

    assert_optimizes_as_eager(
        lambda: optim.AdamW(parameters(device), 0.05, foreach=True), device, ADAM, gradients
    )


# Two parameters of one list that overlap would race in torch's own kernel, so that has no test.
@pytest.mark.parametrize(
    "kind", ["adjacent", "tied groups", "overlapping groups", "one gradient", "weight as gradient"]
)
def test_shared_memory(kind, device):
    size = 1001 if device == "cpu" else 300_001

    def make():
        flat = normal(2 * size, FP32, device)
        start = {"tied groups": 0, "overlapping groups": 1000}.get(kind, size)
        weights = [nn.Parameter(flat[i : i + size]) for i in (0, start)]
        groups = [{"params": [x]} for x in weights] if "groups" in kind else weights
        return optim.AdamW(groups, 0.05, weight_decay=0.5, foreach=True)

    def gradients(weights, step):
        draw_gradients(weights)
        if kind == "one gradient":
            weights[1].grad = weights[0].grad
        if kind == "weight as gradient":  # Eager reads it after its decay and before its update.
            weights[1].grad = weights[0].detach()

    fused = "" if "gradient" in kind else ADAM
    assert_optimizes_as_eager(make, device, fused, gradients)


def tied_network(device):
    network = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).to(device)
    network[2].weight = network[0].weight
    return network


@pytest.mark.parametrize("name", ["AdamW", "LBFGS"])
def test_a_closure_over_tied_weights(name, device):
    def program(fuse):
        network, x = tied_network(device), normal((32, 16), FP32, device)
        options = {"max_iter": 3} if name == "LBFGS" else {"foreach": True}
        optimizer = fuse(getattr(optim, name)(network.parameters(), lr=0.05, **options))

        def closure():
            optimizer.zero_grad()
            loss = (network(x) - x).pow(2).mean()
            loss.backward()
            return loss

        return lambda: {"loss": optimizer.step(closure), **state_of(optimizer)}

    assert_steps_as_eager(program, device, ADAM if name == "AdamW" else "", calls=5)


@pytest.mark.parametrize("clips", [False, True])
def test_a_grad_scaler_skips_the_step_that_overflows(clips, device):
    def program(fuse):
        network, x = tied_network(device), normal((32, 16), FP32, device)
        optimizer = fuse(optim.AdamW(network.parameters(), 0.05, foreach=True))
        scaler = torch.amp.GradScaler(device, init_scale=256, growth_interval=2)
        factors = iter([1, torch.inf, *[1] * STEPS])

        def step():
            optimizer.zero_grad()
            scaler.scale(network(x).pow(2).mean() * next(factors)).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(network.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            return {"scaler": scaler.state_dict(), **state_of(optimizer)}

        return step

    assert_steps_as_eager(program, device, ADAM, STEPS)


@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_hooks_see_the_weights_before_and_after_the_step(is_hooked_first, device):
    def program(fuse):
        weights, seen = parameters(device), {}
        optimizer = optim.AdamW(weights, 0.05, foreach=True)

        def before(*_):
            seen["before"] = [x.detach() * 2 for x in weights]
            weights[1].grad.mul_(0.5)

        def after(*_):
            seen["after"] = weights[0].tolist(), [x.detach() * 2 for x in weights]
            weights[2].detach().clamp_(-1, 1)

        if not is_hooked_first:
            fuse(optimizer)
        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(after)
        if is_hooked_first:
            fuse(optimizer)

        def step():
            draw_gradients(weights)
            optimizer.step()
            return seen | state_of(optimizer)

        return step

    assert_steps_as_eager(program, device, ADAM, calls=5)


def test_a_step_between_the_two_passes_is_still_an_error(device):
    weights = parameters(device)
    optimizer = add2.fuse(optim.AdamW(weights, foreach=True))
    with taking_small_calls():
        for _ in range(4):
            draw_gradients(weights)
            loss = (weights[1] * weights[1]).sum()
            optimizer.step()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("Adam", ASCENT), ("SGD", {"momentum": 0.9, **DECAY}), ("RMSprop", {})],
    ids=["AdamW", "Adam", "SGD", "RMSprop"],
)
def test_no_temporary_is_as_large_as_the_model(name, options):
    weights = parameters("cuda", shapes=[(1024, 1024)] * 16)
    optimizer = add2.fuse(getattr(optim, name)(weights, **options))
    draw_gradients(weights)
    for _ in range(3):
        optimizer.step()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    _, log = logged(optimizer.step)
    extra = torch.cuda.max_memory_allocated() - before
    assert_fused(log, "add")
    assert extra < weights[0].nbytes, f"A step took {extra} more bytes. {described(log)}"


@pytest.mark.cuda
def test_a_captured_step():
    def program(fuse):
        weights = parameters("cuda")
        optimizer = fuse(optim.AdamW(weights, 0.05, capturable=True))
        draw_gradients(weights)
        for _ in range(3):  # A kernel cannot be checked during a capture.
            optimizer.step()

        def step():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step()
            for _ in range(2):
                weights[1].grad.normal_()
                graph.replay()
            torch.cuda.synchronize()
            return state_of(optimizer)

        return step

    assert_steps_as_eager(program, "cuda", "lerp addcmul", calls=2)


def average(a, b):
    torch._foreach_mul_(a, 0.9)
    torch._foreach_add_(a, b, alpha=0.1)


def lion(a, b):
    update = torch._foreach_lerp(a, b, 0.1)
    torch._foreach_sign_(update)
    torch._foreach_add_(a, update, alpha=-0.01)
    return update


def divide(a, b):
    """torch multiplies by the reciprocal of one number, but truly divides by a list of them."""
    torch._foreach_div_(a, 0.7)
    torch._foreach_div_(b, (0.7, 0.3, 1.1, 3.0, 7.0))
    torch._foreach_add_(a, b)


@pytest.mark.parametrize(
    ("function", "fused"), [(average, "mul add"), (lion, "lerp sign add"), (divide, "div add")]
)
def test_lists_in_a_fused_function(function, fused, device):
    def program(fuse):
        form, (a, b) = fuse(function), ([normal(x, FP32, device) for x in SHAPES] for _ in range(2))
        return lambda: {"output": form(a, b), "a": a, "b": b}

    assert_steps_as_eager(program, device, fused)


def test_a_list_that_reads_what_another_row_wrote(device):
    def function(a, b, c, d):
        torch._foreach_mul_([a, b], 0.9)
        torch._foreach_add_([c, d], [b, a], alpha=0.1)
        torch._foreach_sub_([a, b], [d, c])

    size = 1001 if device == "cpu" else 300_001
    assert_as_eager(function, [normal(size, FP32, device) for _ in range(4)])


def test_lists_that_do_not_match_raise_torchs_error(device):
    a = [normal(x, FP32, device) for x in SHAPES]
    with taking_small_calls(), pytest.raises(RuntimeError, match="same number of tensors"):
        add2.fuse(average)(a, a[1:])


def test_a_step_may_free_the_storage_of_its_gradients(device):
    class Freeing(optim.SGD):
        @torch.no_grad()
        def step(self):
            weights = self.param_groups[0]["params"]
            torch._foreach_mul_(weights, 0.9)
            torch._foreach_add_(weights, [x.grad for x in weights])
            for x in weights:
                x.grad.untyped_storage().resize_(0)
                x.grad = None

    assert_optimizes_as_eager(lambda: Freeing(parameters(device)), device)


def read_into_a_new_tensor(weight):
    return torch.tensor([weight])


def read_on_another_thread(weight):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.clone, weight).result()


def read_from_a_file(weight):
    # A GPU's tensor is saved through a copy. Only these tests defer the lists of CPU tensors.
    torch.save(weight.clone() if weight.is_cpu else weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("read", [read_into_a_new_tensor, read_on_another_thread, read_from_a_file])
def test_a_hook_that_reads_past_the_recorder(read, device):
    def make():
        optimizer = optim.AdamW(parameters(device, shapes=[(), (5,)]), foreach=True)
        optimizer.register_step_post_hook(keep_first_weight)
        return optimizer

    def keep_first_weight(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][0]
        optimizer.state[weight]["kept"] = read(weight).detach()

    assert_optimizes_as_eager(make, device)


def test_a_hook_may_swap_a_tensor_that_the_step_has_written(device):
    def make():
        optimizer = optim.AdamW(parameters(device), foreach=True)
        optimizer.register_step_post_hook(reset_averages)
        return optimizer

    def reset_averages(optimizer, *_):
        for average in [x["exp_avg"] for x in optimizer.state.values()]:
            torch.utils.swap_tensors(average, torch.zeros_like(average))

    assert_optimizes_as_eager(make, device)


def test_a_step_that_names_its_own_error_and_asks_whether_it_is_scripted_is_fused(device):
    class IsScripted(RuntimeError):
        def __init__(self):
            super().__init__("This optimizer cannot be scripted.")

    class Decaying(optim.SGD):
        @torch.no_grad()
        def step(self):
            if torch.jit.is_scripting():
                raise IsScripted
            weights = self.param_groups[0]["params"]
            torch._foreach_mul_(weights, 0.9)
            torch._foreach_sub_(weights, [x.grad for x in weights])

    log = assert_optimizes_as_eager(lambda: Decaying(parameters(device)), device, "mul")
    assert not [x for x in log.left if x.name.startswith("_foreach")]


def test_each_of_many_groups_is_one_kernel(device):
    def make():
        groups = [{"params": parameters(device)} for _ in range(12)]
        return optim.AdamW(groups, foreach=True)

    log = assert_optimizes_as_eager(make, device, ADAM)
    assert [len(x.operators) for x in log.kernels] == [8] * 12


def unary_forms(a, b):
    names = "sign round sigmoid rsqrt reciprocal expm1 tanh log1p abs neg floor ceil trunc exp log"
    scaled = torch._foreach_mul(a, 1.5)
    return [getattr(torch, f"_foreach_{name}")(scaled) for name in names.split()]


def binary_forms(a, b):
    return [
        *(torch._foreach_pow(a, x) for x in (2, 0.5, b)),
        *(torch._foreach_lerp(a, b, x) for x in ([0.1, 0.7], b)),
        torch._foreach_maximum(a, 0.1),
        torch._foreach_minimum(a, b),
        torch._foreach_clamp_max(a, [0.1, -0.0]),
        torch._foreach_sub(a, [0.1, 0.3]),
        torch._foreach_div(a, 0.3),
        torch._foreach_addcmul(a, b, b),
        torch._foreach_addcdiv(a, b, a, [1, 0.3]),
    ]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=case_id)
@pytest.mark.parametrize("forms", [unary_forms, binary_forms])
def test_list_forms_that_no_stock_optimizer_uses(forms, dtype):
    class Custom(optim.SGD):
        def step(self):
            return forms(self.param_groups[0]["params"][:2], self.param_groups[0]["params"][2:])

    def program(fuse):
        optimizer = fuse(Custom([random((4099,), dtype, "cuda", special=True) for _ in range(4)]))
        return lambda: {"results": optimizer.step()}

    assert_steps_as_eager(program, "cuda", "sign" if forms is unary_forms else "pow")
