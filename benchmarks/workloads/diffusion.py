"""Training and running Stable Diffusion 1.5, with diffusers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common import Setup, Workload, training

PROMPT_LENGTH = 77


def _text_width(setup: Setup) -> int:
    return setup.size(768, 48)


def _unet(setup: Setup, widths: list[int], layers: int) -> Any:
    from diffusers import UNet2DConditionModel

    widths = setup.size(widths, [32, 32])
    with_attention = len(widths) - 1
    return UNet2DConditionModel(
        sample_size=setup.size(64, 8),
        block_out_channels=widths,
        layers_per_block=setup.size(layers, 1),
        down_block_types=[*["CrossAttnDownBlock2D"] * with_attention, "DownBlock2D"],
        up_block_types=["UpBlock2D", *["CrossAttnUpBlock2D"] * with_attention],
        cross_attention_dim=_text_width(setup),
    )


def _scheduler(kind: Any) -> Any:
    with torch.device("cpu"):  # Schedulers pass their tables to NumPy.
        return kind(
            beta_schedule="scaled_linear", beta_start=8.5e-4, beta_end=0.012, steps_offset=1
        )


def train_unet(setup: Setup) -> Workload:
    """A UNet of three levels learns to predict the noise in latents, given encoded prompts."""
    from diffusers import DDPMScheduler

    unet = setup.fuse(_unet(setup, [320, 640, 640], layers=1))
    scheduler = _scheduler(DDPMScheduler)
    latents = torch.randn(setup.size((6, 4, 64, 64), (2, 4, 8, 8)))
    prompts = torch.randn(len(latents), PROMPT_LENGTH, _text_width(setup))

    def compute_loss() -> Tensor:
        noise = torch.randn_like(latents)
        timesteps = torch.randint(len(scheduler), (len(latents),), device=setup.device)
        noisy = scheduler.add_noise(latents, noise, timesteps)
        with setup.autocast():
            prediction = unet(noisy, timesteps, encoder_hidden_states=prompts).sample
        return F.mse_loss(prediction.float(), noise)

    return training(
        unet, setup.optimizer(torch.optim.AdamW, unet.parameters(), lr=1e-5), compute_loss
    )


def text_to_image(setup: Setup) -> Workload:
    """Two images in fp16: the text encoder, three guided steps of DPM-Solver++, and the VAE."""
    from diffusers import AutoencoderKL, DPMSolverMultistepScheduler, StableDiffusionPipeline
    from transformers import CLIPTextConfig, CLIPTextModel

    def prepare(model: nn.Module) -> Any:
        # diffusers' own `to` warns of any cast.
        nn.Module.to(model, setup.device, setup.size(torch.float16, torch.float32))
        return setup.fuse(model.eval())

    text_config = CLIPTextConfig(
        hidden_size=_text_width(setup),
        intermediate_size=4 * _text_width(setup),
        num_attention_heads=12,
        num_hidden_layers=setup.size(12, 1),
    )
    widths = setup.size([128, 256, 512, 512], [32, 32])
    vae = AutoencoderKL(
        block_out_channels=widths,
        layers_per_block=setup.size(2, 1),
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
    )
    pipeline = StableDiffusionPipeline(
        unet=prepare(_unet(setup, [320, 640, 1280, 1280], layers=2)),
        text_encoder=prepare(CLIPTextModel(text_config)),
        vae=prepare(vae),
        scheduler=_scheduler(DPMSolverMultistepScheduler),
        tokenizer=None,
        feature_extractor=None,
        safety_checker=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    wanted, unwanted = torch.randint(text_config.vocab_size, (2, 2, PROMPT_LENGTH))

    def step() -> list[Tensor]:
        # A tokenizer would need a download, so the prompts are encoded from their tokens here.
        with torch.no_grad():
            result = pipeline(
                prompt_embeds=pipeline.text_encoder(wanted)[0],
                negative_prompt_embeds=pipeline.text_encoder(unwanted)[0],
                num_inference_steps=3,
                output_type="pt",
            )
        return [result.images]

    return Workload(step)
