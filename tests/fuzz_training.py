"""The parts of a training step under add2.fuse, alone and in small networks, against eager.

Sizes, dtypes and layouts are random, and many sizes lie beside a boundary between torch's regimes.
Each mismatch is printed with its seed, which `--seed N --cases 1` runs again.

    python tests/fuzz_training.py --device cuda --cases 500
"""

import argparse
import collections
import math
import random
import warnings

import torch
from torch import nn
from torch.nn import functional as F

from support import label
from training_support import (
    DTYPES,
    FP32,
    assert_as_eager,
    assert_steps_as_eager,
    cancelling,
    fused_operators,
    normal,
    resident_threads,
    spoil,
)

LAYOUTS = [
    *["contiguous"] * 6,
    *["channels last", "channels last", "transposed"],
    *["offset 1", "offset 2", "offset 4", "padded 1", "padded 2", "padded 8"],
]


class Case:
    """Draws a case's operands, and keeps a description of them for the report."""

    def __init__(self, seed, device):
        self.rng, self.device, self.facts = random.Random(seed), device, []
        self.dtype = self.rng.choice(DTYPES)
        self.most = 2**13 if device == "cpu" else 2**23  # Elements in a tensor.

    def pick(self, name, options):
        value = self.rng.choice(list(options))
        self.facts.append(f"{name} {value}")
        return value

    def size(self, edges, least=1, most=None):
        """Beside one of `edges`, or else log-uniform."""
        most = max(most or self.most, least)
        if self.rng.random() < 0.6:
            size = self.rng.choice(edges) + self.rng.choice([-8, -4, -2, -1, 0, 0, 1, 2, 4, 8])
            if least <= size <= most:
                return size
        size = round(math.exp(self.rng.uniform(math.log(least), math.log(most))))
        return max(least, size - size % self.rng.choice([1, 2, 8]))

    def shape(self, *edges, least=1):
        """An axis for each list of edges. Whichever is drawn first may take most of the room."""
        sizes = [least] * len(edges)
        for axis in self.rng.sample(range(len(edges)), len(edges)):
            sizes[axis] = self.size(edges[axis], least, self.most * least // math.prod(sizes))
        return tuple(sizes)

    def layout(self, shape, options=LAYOUTS):
        self.facts.append(f"shape {shape}")
        return self.pick("layout", [x for x in options if len(shape) > 1 or x != "channels last"])

    def tensor(self, shape, grad=True, layouts=LAYOUTS):
        x = normal(shape, self.dtype, self.device, self.layout(shape, layouts), grad)
        axis = self.rng.randrange(len(shape))
        if len(shape) > 1 and shape[axis] > 8 and self.rng.random() < 0.2:
            self.facts.append("special values")
            spoil(x, axis)
        return x


def random_numbers(case):
    threads, p = resident_threads(case.device), case.pick("p", [0.04, 0.1, 0.15, 0.5, 0.9])
    functions = {
        "dropout": lambda x: F.dropout(x, p) + x,
        "dropout of a product": lambda x: F.dropout(x * 3, p),
        "dropout in place": lambda x: F.dropout(x * 3, p, inplace=True),
        "uniform_": lambda x: x * torch.empty_like(x).uniform_(-p, 2),
        "normal_": lambda x: x * torch.empty_like(x).normal_(p, 2),
        "rand and randn": lambda x: torch.rand_like(x) * x + torch.randn_like(x),
        "drop-path": lambda x: x * x.new_empty(len(x), *[1] * (x.dim() - 1)).bernoulli_(p).div_(p),
    }
    if case.rng.random() < 0.5:
        shape = case.shape([256, *(threads * n for n in (1, 2, 4, 8, 16))])
    else:
        shape = case.shape(*[[8, 64, 768]] * case.rng.randint(2, 4))
    return assert_as_eager(functions[case.pick("of", functions)], [case.tensor(shape)])


def sums(case):
    edges = [8, 16, 32, 64, 128, 256, 512, 1020, 2040, 4080, 8160, 10_240, 130_560]
    shape = case.shape(*[edges] * case.rng.choice([1, 2, 2, 2, 3, 4]))
    axes = sorted(case.rng.sample(range(len(shape)), case.rng.randint(1, len(shape))))
    case.facts.append(f"axes {axes}")
    kept = [1 if i in axes else size for i, size in enumerate(shape)]
    functions = {
        "sum": lambda x, bias: x.sum(axes),
        "sum of a product": lambda x, bias: (x * 0.75).sum(axes, keepdim=True),
        "mean": lambda x, bias: (x * 0.75).mean(axes),
        "wide sum": lambda x, bias: (-x).sum(axes, dtype=FP32),
        "bias gradient": lambda x, bias: F.relu(x + bias),
    }
    x = cancelling(shape, axes, case.dtype, case.device, case.layout(shape))
    bias = normal(kept, case.dtype, case.device, grad=True)
    return assert_as_eager(functions[case.pick("of", functions)], [x, bias])


def batch_norm(case):
    rows, channels, image = [16, 256, 1792, 32_768], [8, 32, 64], [32, 64, 128, 256, 512]
    rank = case.rng.choice([2, 3, 4, 4, 4])
    shape = case.shape(*[rows, channels, image, [2, 7, 16]][:rank], least=2)
    x = case.tensor(shape, layouts=[*LAYOUTS, *["channels last"] * 6])
    dtype = case.pick("parameters", [FP32, case.dtype])
    parameters = [normal(shape[1], dtype, case.device, grad=True) for _ in range(2)]
    statistics = [normal(shape[1], dtype, case.device).abs() for _ in range(2)]
    endings = {"nothing": lambda y, x: y, "relu": lambda y, x: y.relu_(), "sum": torch.add}
    ending, momentum = endings[case.pick("then", endings)], case.pick("momentum", [0.1, 0.03, 1.0])

    def function(x, weight, bias, mean, variance):
        return ending(F.batch_norm(x, mean, variance, weight, bias, True, momentum), x)

    with torch.backends.cudnn.flags(enabled=False):
        return assert_as_eager(function, [x, *parameters, *statistics])


def group_norm(case):
    groups = case.pick("groups", [1, 4, 32])
    case.most //= groups
    batch, width, image = case.shape([2, 128], [2, 10, 32], [32, 512, 4096], least=2)
    x = case.tensor((batch, groups * width, image))
    parameters = [normal(x.size(1), case.dtype, case.device, grad=True) for _ in range(2)]
    return assert_as_eager(
        lambda x, *rest: F.silu(F.group_norm(x, groups, *rest)), [x, *parameters]
    )


def softmax(case):
    lengths = [32, 1024, 2048, 4096, 8192, 9216, 12_256, 24_512, 50_257]
    shape = case.shape([16, 128], lengths, least=2)
    targets = torch.randint(shape[1], shape[:1], device=case.device)
    targets[1::7] = -100
    functions = {
        "softmax": lambda x: (x * 3).softmax(-1),
        "log_softmax": lambda x: (x * 3).log_softmax(-1),
        "wide log_softmax": lambda x: x.log_softmax(-1, dtype=FP32),
        "loss with logits": lambda x: (logits := x * 3, F.cross_entropy(logits.float(), targets)),
        "label smoothing": lambda x: F.cross_entropy(x.float(), targets, label_smoothing=0.1),
    }
    return assert_as_eager(functions[case.pick("of", functions)], [case.tensor(shape)])


def activations(case):
    names = ["hardswish", "hardsigmoid", "hardtanh", "relu6", "elu", "selu", "softplus", "mish"]
    activation, x = getattr(F, case.pick("of", names)), case.tensor(case.shape([8], [8, 768]))
    return assert_as_eager(lambda x: activation(x * 4), [x])


def indexed_loads(case):
    kind = case.pick("of", ["embedding", "index_select", "gather", "roll"])
    shape = case.shape(*[[8, 16, 768]] * (2 if kind == "embedding" else case.rng.randint(1, 3)))
    axis = 0 if kind == "embedding" else case.pick("axis", range(len(shape)))
    count, shift = case.size([16], most=2 * shape[axis]), case.pick("shift", range(-20, 20))
    sizes = [count if i == axis else size for i, size in enumerate(shape)]
    index = torch.randint(shape[axis], sizes if kind == "gather" else [count], device=case.device)
    functions = {
        "embedding": lambda x, index: F.embedding(index, x) * 2,
        "index_select": lambda x, index: x.index_select(axis, index) * 2,
        "gather": lambda x, index: x.gather(axis, index) * 2,
        "roll": lambda x, index: x.roll(shift, axis) + x,
    }
    # torch adds up the gradients of repeated indices in no fixed order.
    return assert_as_eager(functions[kind], [case.tensor(shape, grad=kind == "roll"), index])


class OverChannels(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


# Autograd saves the result of none of these, so an ending may overwrite it.
LAYERS = {
    "convolution": lambda n: nn.Conv2d(n, n, 3, padding=1),
    "convolution without bias": lambda n: nn.Conv2d(n, n, 3, padding=1, bias=False),
    "1x1 convolution": lambda n: nn.Conv2d(n, n, 1),
    "batch norm": nn.BatchNorm2d,
    "group norm": lambda n: nn.GroupNorm(8, n),
    "layer norm": lambda n: OverChannels(nn.LayerNorm(n)),
    "linear": lambda n: OverChannels(nn.Linear(n, n)),
}
# Each takes a layer's result and its input.
ENDINGS = {
    "nothing": lambda y, x: y,
    "relu_": lambda y, x: y.relu_(),
    "+=": lambda y, x: y.add_(x),
    "+= and relu_": lambda y, x: y.add_(x).relu_(),
    "dropout in place": lambda y, x: F.dropout(y, 0.1, inplace=True),
    "dropout and sum": lambda y, x: x + F.dropout(y, 0.1),
    "silu": lambda y, x: F.silu(y),
    "gate": lambda y, x: y * y.mean((2, 3), keepdim=True).sigmoid_(),
    "centred": lambda y, x: y - y.sum((0, 2, 3), keepdim=True).div_(y[:, 0].numel()),
    "softmax": lambda y, x: y.flatten(2).softmax(-1).view(y.shape) + x,
}


def networks(case):
    """Several features in a row, so that each meets the pending work of the others."""
    side = 4 if case.device == "cpu" else case.pick("side", [14, 32, 64])
    shape = case.pick("batch", [2, 8]), case.pick("channels", [32, 64]), side, side
    count, autocasts = case.rng.randint(2, 3), case.pick("autocast", [False, case.dtype != FP32])
    names = [(case.pick("layer", LAYERS), case.pick("then", ENDINGS)) for _ in range(count)]
    dtype = FP32 if autocasts else case.dtype
    layers = nn.ModuleList(LAYERS[name](shape[1]) for name, _ in names).to(case.device, dtype)
    x = normal(shape, dtype, case.device, case.layout(shape, ["contiguous", "channels last"]), True)

    def function(x, layers):
        with torch.autocast(case.device, case.dtype, enabled=autocasts):
            for layer, (_, ending) in zip(layers, names, strict=True):
                x = ENDINGS[ending](layer(x), x)
        return x

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        return assert_as_eager(function, [x, layers])


OPTIONS = {
    "SGD": {"momentum": [0, 0.9], "dampening": [0, 0.3]},
    "Adam": {"amsgrad": [False, True], "betas": [(0.9, 0.999), (0.5, 0.9), (0.0, 0.99)]},
    "AdamW": {"amsgrad": [False, True], "eps": [1e-8, 1e-3]},
    "RMSprop": {"momentum": [0, 0.9], "centered": [False, True]},
    "Adagrad": {"lr_decay": [0, 0.1]},
    "Adadelta": {},
    "Adamax": {},
    "NAdam": {"decoupled_weight_decay": [False, True]},
    "RAdam": {"decoupled_weight_decay": [False, True]},
    "ASGD": {"t0": [2, 1e6]},
}


def optimizers(case):
    name = case.pick("of", OPTIONS)
    choices = {"weight_decay": [0, 0.1], "maximize": [False, False, True], **OPTIONS[name]}
    options = {key: case.pick(key, values) for key, values in choices.items()}
    case.most //= 16
    shapes = [case.shape([4], [8, 65_536]) for _ in range(case.rng.randint(1, 6))]
    layouts = [case.layout(x, [*LAYOUTS, *["contiguous"] * 20]) for x in shapes]
    dtypes = [case.pick("dtype", [case.dtype] * 4 + [FP32]) for _ in shapes]
    first_steps = [case.pick("from step", [0, 0, 0, 1, 2]) for _ in shapes]

    def program(fuse):
        rows = zip(shapes, dtypes, layouts, strict=True)
        weights = [normal(shape, dtype, case.device, layout, True) for shape, dtype, layout in rows]
        optimizer = fuse(getattr(torch.optim, name)(weights, lr=0.05, foreach=True, **options))
        numbers = iter(range(7))

        def step():
            number = next(numbers)
            for x, first in zip(weights, first_steps, strict=True):
                x.grad = torch.randn_like(x) if number >= first else None
            optimizer.step()
            gradients = [x.grad for x in weights]
            return {"weight": weights, "gradient": gradients, **optimizer.state_dict()}

        return step

    return assert_steps_as_eager(program, case.device, calls=7)


# Each with the operators that show that its own feature was fused, and not only a neighbour.
FEATURES = {
    random_numbers: ("dropout", "uniform", "normal", "rand", "bernoulli"),
    sums: ("sum", "mean"),
    batch_norm: ("batch_norm",),
    group_norm: ("group_norm_backward",),
    softmax: ("softmax_backward",),
    activations: ("backward",),
    indexed_loads: ("embedding", "index_select", "gather", "roll"),
    networks: ("norm", "sum", "mean", "dropout", "softmax", "add"),
    optimizers: ("add",),
}
# The features that have more regimes are drawn more often.
DRAWS = [*FEATURES, random_numbers, sums, sums, batch_norm, batch_norm, networks]


def check_case(seed, device, features=DRAWS):
    """Returns the feature that was drawn, and how the case ended."""
    case = Case(seed, device)
    feature = case.rng.choice(features)
    torch.manual_seed(seed)
    try:
        names = " ".join(fused_operators(feature(case)))
    except Exception as error:
        facts = ", ".join([feature.__name__, label(case.dtype), *case.facts])
        print(f"seed {seed}: {facts}\n{type(error).__name__}: {error}\n", flush=True)
        if device != "cpu":
            torch.cuda.synchronize()  # After a fault on the GPU this raises: no case could pass.
        # A kernel that fails its self-check costs speed, and no bit.
        return feature.__name__, "stepped aside" if isinstance(error, Warning) else "mismatched"
    is_fused = any(part in names for part in FEATURES[feature])
    return feature.__name__, "fused" if is_fused else "left to torch"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--only", choices=[x.__name__ for x in FEATURES], help="draw one feature")
    options = parser.parse_args()
    features = [x for x in DRAWS if options.only in (None, x.__name__)]
    warnings.filterwarnings("error", "add2")
    counts = collections.defaultdict(collections.Counter)
    for seed in range(options.seed, options.seed + options.cases):
        feature, ending = check_case(seed, options.device, features)
        counts[feature][ending] += 1
    for feature, endings in sorted(counts.items()):
        print(f"{feature}: {dict(endings)}")
    raise SystemExit(any(x["mismatched"] for x in counts.values()))


if __name__ == "__main__":
    main()
