"""Stock torchvision and timm models, with random weights, with add2.enable() off and on."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import add2
from results import Goal, Results, Row, argument_parser, with_progress
from timing import Clock, device_clock, race, wall_clock

# The library, its name for the model, and the goal for bf16 inference at batch 128.
MODELS = {
    "VGG-16": ("torchvision", "vgg16", 1.15),
    "MLP-Mixer B/16": ("timm", "mixer_b16_224", 1.08),
    "ConvNeXt-T": ("torchvision", "convnext_tiny", 1.03),
    "Swin-T": ("torchvision", "swin_t", 1.03),
    "ResNet-50": ("torchvision", "resnet50", 0.99),
}

GRAPHED = "inference in a CUDA graph"

Step = Callable[[nn.Module, Tensor], list[Tensor]]


def create(name: str) -> nn.Module:
    library, key, _ = MODELS[name]
    module = importlib.import_module(library)
    model: nn.Module = (
        module.create_model(key) if library == "timm" else module.models.get_model(key)
    )
    if getattr(getattr(model, "avgpool", None), "output_size", None) == (7, 7):
        model.avgpool = nn.Identity()  # It is one at 224 x 224, and has no deterministic backward.
    for parameter in model.parameters():
        if not parameter.any():  # Zero biases and heads would make any two outputs equal.
            nn.init.normal_(parameter, std=0.02)
    return model


@torch.no_grad()
def infer(model: nn.Module, images: Tensor) -> list[Tensor]:
    return [model(images)]


def train(model: nn.Module, images: Tensor) -> list[Tensor]:
    """One step of SGD at a rate of zero, so that every step starts from the same weights."""
    parameters = list(model.parameters())
    output = model(images)
    gradients = torch.autograd.grad(output.float().square().mean(), parameters)
    with torch.no_grad():
        torch._foreach_add_(parameters, gradients, alpha=0)  # type: ignore[arg-type]
    return [output, *gradients]


def check(work: Callable[[], list[Tensor]], device: str) -> None:
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    expected = work()
    torch.manual_seed(0)
    with add2.enabled(device):
        actual = work()
    torch.use_deterministic_algorithms(False)
    if not all(map(torch.equal, actual, expected)):
        raise SystemExit("an output or a gradient changed under add2.enable()")


def switched_on(clock: Clock, device: str) -> float:
    with add2.enabled(device):
        return clock()


def measure(
    model: nn.Module, step: Step, batch: int, device: str, seconds: float, graphed: bool
) -> dict[str, float]:
    images = torch.randn(batch, 3, 224, 224, device=device, dtype=next(model.parameters()).dtype)
    work = partial(step, model.train(step is train), images)
    check(work, device)
    if graphed:  # Leaves out the host, which cannot keep a fast GPU busy with some of these.
        with add2.enabled(device):
            on = device_clock(work, 1)
        return race({"on": on, "off": device_clock(work, 1)}, 5)
    clock = wall_clock(work, 2, device)
    rounds = max(3, int(seconds * 1e6 / (6 * clock())))
    return race({"on": partial(switched_on, clock, device), "off": clock}, rounds)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--batches", nargs="+", type=int, help="128, 8 and 1 on a GPU; 1 on the CPU"
    )
    parser.add_argument("--seconds", type=float, default=1, help="to spend timing each row")
    options = parser.parse_args()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic cuBLAS.

    gpu = options.device == "cuda"
    names = [name for name in options.models if importlib.util.find_spec(MODELS[name][0])]
    for name in sorted(set(options.models) - set(names)):
        print(f"skipping {name}: {MODELS[name][0]} is not installed", file=sys.stderr)
    batches = options.batches or ([128, 8, 1] if gpu else [1])
    runs: list[tuple[str, Step, int]] = [("inference", infer, batch) for batch in batches]
    runs.append(("training step", train, batches[0]))
    if gpu:
        runs.append((GRAPHED, infer, batches[0]))

    results = Results.start(options.device)
    for name in with_progress(names, names):
        with torch.device(options.device):
            model = create(name).to(torch.bfloat16 if gpu else torch.float32)
        for group, step, batch in runs:
            goal = Goal(MODELS[name][2] if (step, batch) == (infer, 128) else 0.99, "off")
            times = measure(model, step, batch, options.device, options.seconds, group == GRAPHED)
            results.rows.append(
                Row(group, f"{name}, batch {batch}", times, goal=goal if gpu else None)
            )
    results.finish(options.json)


if __name__ == "__main__":
    main()
