"""The gradients that real models need besides the large items, and a whole fine-tuning run."""

import copy
import io
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import add2
from support import random
from training_support import (
    BF16,
    FP16,
    FP32,
    assert_as_eager,
    assert_fused,
    assert_same_snapshots,
    case_id,
    generator_state,
    logged,
    normal,
    snapshot,
    spoil,
    taking_small_calls,
)

pytestmark = pytest.mark.filterwarnings("error:add2")

ACTIVATIONS = {
    "hardswish": (F.hardswish, "hardswish_backward"),
    "hardsigmoid": (F.hardsigmoid, "hardsigmoid_backward"),
    "hardtanh": (partial(F.hardtanh, min_val=-0.3, max_val=1.7), "hardtanh_backward"),
    "relu6": (F.relu6, "hardtanh_backward"),
    "elu": (partial(F.elu, alpha=0.7), "elu_backward"),
    # In place, the gradient is computed from the result, by another formula.
    "elu in place": (lambda x: F.elu(x.clone(), 0.7, inplace=True), "elu_backward"),
    "selu": (F.selu, "elu_backward"),
    "softplus": (partial(F.softplus, beta=1.5, threshold=6), "softplus_backward"),
    "mish": (F.mish, "mish_backward"),
}


def every_kind_of_value(dtype):
    """Every number of a 16-bit dtype. For float32: the kinks, their neighbours, and a sample."""
    if dtype == FP32:
        kinks = torch.tensor([-3, -0.3, 0, 1.7, 3, 4, 6, 20, -90, 90], device="cuda")
        sample = random((65_506,), dtype, "cuda", special=True) * 4
        return torch.cat([kinks, kinks.nextafter(kinks + 1), kinks.nextafter(kinks - 1), sample])
    values = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    return values.masked_fill(values.isnan(), torch.nan)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=case_id)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_gradient_of_an_activation(name, dtype):
    activation, fused = ACTIVATIONS[name]
    x = every_kind_of_value(dtype).requires_grad_()
    assert_as_eager(lambda x: activation(x) * 1.5, [x], fused)


@pytest.mark.cuda
def test_the_gradients_of_all_activations_in_float16():
    def function(*inputs):
        return [f(x) * 1.5 for (f, _), x in zip(ACTIVATIONS.values(), inputs, strict=True)]

    inputs = [every_kind_of_value(FP16).requires_grad_() for _ in ACTIVATIONS]
    assert_as_eager(function, inputs, " ".join(fused for _, fused in ACTIVATIONS.values()))


def test_a_second_derivative(device):
    def function(x):
        output = F.softplus(x * 2) + F.elu(x).log_softmax(-1)
        return torch.autograd.grad(output.pow(2).sum(), x, create_graph=True)

    assert_as_eager(function, [normal((9, 32), FP32, device, grad=True)])


def group_norm(x, weight, bias, groups):
    return F.silu(F.group_norm(x, groups, weight, bias))


# torch sums an image with one warp if it has under 512 elements, and the parameters' gradients
# with another kernel if the batch is over 128.
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((2, 64, 64, 64), 32, BF16),
        ((3, 96, 61, 67), 32, FP32),
        ((2, 320, 7, 73), 32, BF16),
        ((2, 64, 16, 32), 1, FP16),
        ((128, 16, 8, 8), 16, BF16),
        ((127, 16, 8, 8), 4, FP32),
    ],
    ids=case_id,
)
def test_the_gradients_of_group_norm(shape, groups, dtype):
    inputs = [normal(x, dtype, grad=True) for x in (shape, shape[1], shape[1])]
    assert_as_eager(group_norm, [*inputs, groups], "native_group_norm_backward")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "kind",
    [
        "channels last",
        "offset 1",
        "special values",
        "frozen",
        "no parameters",
        "no image",
        "large batch",
    ],
)
def test_the_gradients_of_an_unusual_group_norm(kind):
    layout = kind if kind in ("channels last", "offset 1") else "contiguous"
    shape = {"no image": (9, 64), "large batch": (129, 64, 8, 8)}.get(kind, (9, 64, 32, 32))
    x = normal(shape, BF16, layout=layout, grad=True)
    parameters = [normal(64, BF16, grad=kind != "frozen") for _ in range(2)]
    if kind == "special values":
        spoil(x, 0)
    if kind == "no parameters":
        parameters = [None, None]
    assert_as_eager(group_norm, [x, *parameters, 8])


# One warp takes a row of up to 1024 elements. A longer row has a block, whose size grows with it
# until 1024 vectors. It is summed in a tree only if it is aligned and under about 48 kB.
@pytest.mark.cuda
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (9, BF16),
        (1024, FP32),
        (1025, BF16),
        (1032, FP16),
        (2052, FP32),
        (4104, BF16),
        (12_000, FP32),
        (12_288, FP32),
        (24_504, BF16),
        (24_576, BF16),
        (50_257, BF16),
        (50_257, FP32),
    ],
    ids=case_id,
)
def test_the_gradient_of_softmax_at_any_length(length, dtype, name):
    x = spoil(normal((120, length), dtype, grad=True), 0)
    assert_as_eager(lambda x: getattr(x * 3, name)(-1), [x], f"_{name}_backward_data")


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["offset 1", "padded 3", "transposed"])
def test_the_gradient_of_softmax_follows_the_layout_of_its_seed(layout):
    def like(output):
        return normal(output.shape, output.dtype, layout=layout)

    x = normal((40, 4096), FP32, grad=True)
    assert_as_eager(lambda x: (x * 3).log_softmax(-1), [x], "mul", like)


def labels(rows, classes, device="cuda"):
    targets = torch.randint(classes, (rows,), device=device)
    targets[::7] = -100
    return targets


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("classes", "dtype", "reduction"),
    [(1000, FP32, "mean"), (1000, BF16, "none"), (32_128, BF16, "sum"), (50_257, BF16, "mean")],
    ids=case_id,
)
def test_label_smoothing(classes, dtype, reduction):
    def function(x, targets):
        return F.cross_entropy(x.float(), targets, reduction=reduction, label_smoothing=0.1)

    inputs = normal((200, classes), dtype, grad=True), labels(200, classes)
    assert_as_eager(function, inputs, "_log_softmax_backward_data")


def test_class_weights_and_soft_targets(device):
    def function(x, targets, weight, soft):
        hard = F.cross_entropy(x * 2, targets, weight, label_smoothing=0.1)
        return hard, F.cross_entropy(x * 3, soft, label_smoothing=0.1)

    x, weight = normal((64, 1000), FP32, device, grad=True), torch.rand(1000, device=device)
    inputs = x, labels(64, 1000, device), weight, x.detach().flip(0).softmax(-1)
    assert_as_eager(function, inputs, "_log_softmax_backward_data")


@pytest.mark.cuda
@pytest.mark.parametrize("classes", [50_257, 50_304])
@pytest.mark.parametrize("uses_logits", [False, True])
def test_a_language_models_head_that_returns_its_logits(uses_logits, classes):
    """As nanoGPT's does. Padding GPT-2's vocabulary must not change a product's bits."""

    def function(x, head, targets):
        with torch.autocast("cuda", BF16):
            logits = head(x)
            loss = F.cross_entropy(logits.view(-1, classes), targets)
        return logits if uses_logits else logits.detach(), loss

    head = nn.Linear(64, classes, bias=False, device="cuda")
    inputs = normal((2, 128, 64), FP32, grad=True), head, labels(256, classes)
    assert_as_eager(function, inputs, "_log_softmax_backward_data|sub")


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_convolutions_in_training(layout):
    def function(x, network):
        with torch.autocast("cuda", BF16):
            return network(x)

    network = nn.Sequential(
        *(nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.SiLU()),
        *(nn.Conv2d(64, 64, 3, stride=2, groups=64), nn.Hardswish(), nn.Conv2d(64, 33, 1)),
    )
    x = normal((8, 32, 64, 64), FP32, layout=layout, grad=True)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_as_eager(function, [x, network.to("cuda")], "silu silu_backward")


@pytest.mark.cuda
def test_a_long_softmax_of_a_cast_that_follows_a_write():
    def function(x, head):
        capped = (x @ head).div_(30).tanh()
        return capped.float().log_softmax(-1), capped

    inputs = normal((128, 64), BF16), normal((64, 10_000), BF16)
    assert_as_eager(function, inputs, "_log_softmax", calls=6)


def minilm():
    """A small pretrained BERT. Without a network, it is the same model with random weights."""
    transformers, hub = map(pytest.importorskip, ("transformers", "huggingface_hub"))
    name = "sentence-transformers/all-MiniLM-L6-v2"
    options = {"attn_implementation": "eager"}  # Fused attention's gradients vary from run to run.
    try:
        # One request tells at once, where from_pretrained would keep trying for many seconds.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=3)
        return transformers.BertForMaskedLM.from_pretrained(name, **options)
    except Exception as error:  # Each release of the hub has the errors of another HTTP client.
        warnings.warn(f"{name} has random weights here: {error!r}", stacklevel=1)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **options))


class FineTuning:
    def __init__(self, model, fuse):
        self.model, self.device = fuse(copy.deepcopy(model).train()), model.device.type
        groups = [
            {"params": [x for x in self.model.parameters() if x.dim() > 1]},
            {"params": [x for x in self.model.parameters() if x.dim() == 1], "weight_decay": 0},
        ]
        self.optimizer = fuse(torch.optim.AdamW(groups, lr=1e-4))
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 200)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    def step(self, ids):
        masked = ids.masked_fill(torch.rand(ids.shape, device=ids.device) < 0.15, 103)
        with torch.autocast(self.device, BF16, enabled=self.device != "cpu"):
            loss = self.model(masked, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loss.detach()

    def state_dict(self):
        states = {name: part.state_dict() for name, part in self.parts.items()}
        return states | {"generator": generator_state(self.device)}

    def load_state_dict(self, states):
        for name, part in self.parts.items():
            part.load_state_dict(states[name])
        (torch if self.device == "cpu" else torch.cuda).set_rng_state(states["generator"])


@pytest.mark.parametrize(
    ("device", "steps", "batch"),
    [
        pytest.param("cpu", 2, (2, 8), marks=pytest.mark.slow),
        pytest.param("cuda", 200, (8, 64), marks=pytest.mark.cuda),
    ],
    ids=case_id,
)
def test_fine_tuning_that_is_resumed_halfway_ends_in_eagers_weights(device, steps, batch):
    model, batches = minilm().to(device), torch.randint(1000, 3000, (steps, *batch), device=device)
    torch.manual_seed(1)
    eager = FineTuning(model, lambda x: x)
    expected = torch.stack([eager.step(ids) for ids in batches])
    expected = snapshot({"losses": expected, **eager.state_dict()})

    torch.manual_seed(1)
    with taking_small_calls(), add2.enabled(device):
        run, file = FineTuning(model, add2.fuse), io.BytesIO()
        losses = [run.step(ids) for ids in batches[: steps // 2]]
        torch.save(run.state_dict(), file)
        file.seek(0)
        torch.manual_seed(2)  # A new process would not find the generator where it was.
        run = FineTuning(model, add2.fuse)
        run.load_state_dict(torch.load(file))
        losses += [run.step(ids) for ids in batches[steps // 2 : -1]]
        last, log = logged(lambda: run.step(batches[-1]))
    actual = snapshot({"losses": torch.stack([*losses, last]), **run.state_dict()})
    assert_same_snapshots(actual, expected, f"After {steps} steps")
    if device != "cpu":
        assert_fused(log, "native_dropout native_dropout_backward sum lerp addcdiv")


@pytest.mark.cuda
def test_log_probabilities_that_are_transposed_before_the_loss():
    def function(x, targets):
        scores = F.log_softmax(x * 2, -1).transpose(0, 1).reshape(-1, 2048)
        return F.nll_loss(scores, targets, ignore_index=0)

    targets = torch.randint(2048, (24,), device="cuda")
    targets[::5] = 0
    inputs = normal((6, 4, 2048), FP32, grad=True), targets
    assert_as_eager(function, inputs, "_log_softmax_backward_data", calls=5)
