"""The jobs that jobs.py measures. Weights and data are random, so nothing is downloaded.

To add one, write a function from a `Setup` to a `Workload`, and give it a line in `JOBS`. The
function runs with the job's device as the default device, but the step that it returns does not.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch

from . import diffusion, language, nanogpt, reinforcement, science, vision
from .common import Fuse, MakeOptimizer, Setup, Workload, stock_optimizer

__all__ = [
    "CHANGING_SHAPES",
    "JOBS",
    "TRAINING_STEPS",
    "Fuse",
    "Job",
    "MakeOptimizer",
    "Workload",
    "stock_optimizer",
]


@dataclass(frozen=True)
class Job:
    group: str
    build: Callable[[Setup], Workload]
    gigabytes: float  # An estimate for one copy and its CUDA context, to decide who shares a GPU.
    libraries: tuple[str, ...] = ()

    def missing(self) -> list[str]:
        return [name for name in self.libraries if not importlib.util.find_spec(name)]

    def create(
        self,
        device: str,
        fuse: Fuse = lambda model: model,
        optimizer: MakeOptimizer = stock_optimizer,
    ) -> Workload:
        """A new copy, with the same weights and data at every call. On the CPU it is tiny."""
        torch.manual_seed(0)
        with torch.device(device):
            return self.build(Setup(device, device == "cpu", fuse, optimizer))


_WHOLE, TRAINING_STEPS, CHANGING_SHAPES = "complete jobs", "training steps", "changing shapes"
_TRANSFORMERS, _PEFT = ("transformers",), ("transformers", "peft")

JOBS = {
    "nanogpt": Job(_WHOLE, nanogpt.pretrain, 7.5),
    "bert-fp16": Job(_WHOLE, language.finetune_bert, 6.5, _TRANSFORMERS),
    "resnet50-sgd": Job(_WHOLE, vision.train_resnet, 7, ("torchvision",)),
    "vit-ema": Job(_WHOLE, vision.train_vit, 8.5, ("timm",)),
    "unet": Job(_WHOLE, diffusion.train_unet, 10, ("diffusers",)),
    "lora-checkpoints": Job(_WHOLE, language.finetune_with_checkpoints, 9, _PEFT),
    "mixture-of-experts": Job(_WHOLE, language.train_experts, 9, _TRANSFORMERS),
    "deltanet-prefill": Job(_WHOLE, language.score_with_deltanet, 4.5, _TRANSFORMERS),
    "generate": Job(_WHOLE, language.generate, 3, _PEFT),
    "stable-diffusion": Job(_WHOLE, diffusion.text_to_image, 7, ("diffusers", "transformers")),
    "mask-rcnn": Job(_WHOLE, vision.detect, 4.5, ("torchvision",)),
    "graph-attention": Job(_WHOLE, science.train_graph_attention, 7.5, ("torch_geometric",)),
    "physics-informed": Job(_WHOLE, science.train_physics_informed, 4.5),
    "fluid-stencil": Job(_WHOLE, science.simulate_cavity, 2),
    "ppo": Job(_WHOLE, reinforcement.ppo, 1),
    "gpt2": Job(TRAINING_STEPS, language.gpt2_step, 8, _TRANSFORMERS),
    "bert": Job(TRAINING_STEPS, language.bert_step, 4, _TRANSFORMERS),
    "qwen3-lora": Job(TRAINING_STEPS, language.lora_step, 5, _PEFT),
    "swin-t": Job(TRAINING_STEPS, vision.swin_step, 6, ("timm",)),
    "resnet50": Job(TRAINING_STEPS, vision.resnet_step, 5.5, ("timm",)),
    "random-lengths": Job(CHANGING_SHAPES, language.finetune_on_random_lengths, 7, _TRANSFORMERS),
}
