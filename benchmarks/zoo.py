"""Stock models with random weights. The large ones have few layers, which changes no ratio much."""

import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Model:
    library: str
    build: Callable[[Any], nn.Module]  # Given that library.
    inputs: Callable[[int], Inputs]  # Given the size of a batch.
    batch: int
    channels_last: bool = False

    def create(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.build(importlib.import_module(self.library))
        if getattr(getattr(model, "avgpool", None), "output_size", None) == (7, 7):
            # It is the identity at 224 x 224, and has no deterministic backward.
            model.avgpool = nn.Identity()
        for parameter in model.parameters():
            if not parameter.any():  # Zero biases and heads would make any two outputs equal.
                nn.init.normal_(parameter, std=0.02)
        return model.to(memory_format=torch.channels_last) if self.channels_last else model  # type: ignore[call-overload]

    def batch_of(self, size: int, dtype: torch.dtype) -> Inputs:
        layout = torch.channels_last if self.channels_last else torch.preserve_format
        return {
            name: x.to(dtype, memory_format=layout) if x.is_floating_point() else x
            for name, x in self.inputs(size).items()
        }


def twin_of(model: nn.Module) -> Any:
    """New modules around the same weights, so that one of the two can be fused."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def first_output(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _vision(library: str, key: str, batch: int, channels_last: bool = False) -> Model:
    def build(module: Any) -> nn.Module:
        return module.create_model(key) if library == "timm" else module.models.get_model(key)

    def images(count: int) -> Inputs:
        return {"x": torch.randn(count, 3, 224, 224)}

    return Model(library, build, images, batch, channels_last)


def _language(kind: str, batch: int, tokens: int, **config: Any) -> Model:
    def build(module: Any) -> nn.Module:
        usual = {"vocab_size": 8000, "pad_token_id": 0, "use_cache": False}
        layers = {"num_layers": 2} if kind == "t5" else {"num_hidden_layers": 4}
        return module.AutoModel.from_config(
            module.AutoConfig.for_model(kind, **usual | layers | config)
        )

    def inputs(n: int) -> Inputs:
        ids = torch.randint(5, 1000, (n, tokens))
        return {"input_ids": ids, **({"decoder_input_ids": ids} if kind == "t5" else {})}

    return Model("transformers", build, inputs, batch)


def _decoder(width: int, hidden: int, heads: int, key_heads: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


def _whisper(module: Any) -> nn.Module:
    heads = {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
    config = module.WhisperConfig(
        d_model=768, encoder_ffn_dim=3072, encoder_layers=4, decoder_layers=1, **heads
    )
    return module.WhisperModel(config).encoder


class _Decoding(nn.Module):
    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, z: Tensor) -> Tensor:
        return self.autoencoder.decode(z).sample


def _sd_vae(module: Any) -> nn.Module:
    return _Decoding(
        module.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
        )
    )


def _flux_inputs(count: int) -> Inputs:
    return {
        "hidden_states": torch.randn(count, 4096, 64),
        "encoder_hidden_states": torch.randn(count, 512, 4096),
        "pooled_projections": torch.randn(count, 768),
        "timestep": torch.rand(count),
        "img_ids": torch.randn(4096, 3),
        "txt_ids": torch.randn(512, 3),
    }


def _wan_inputs(count: int) -> Inputs:
    return {
        "hidden_states": torch.randn(count, 16, 5, 60, 104),
        "timestep": torch.rand(count),
        "encoder_hidden_states": torch.randn(count, 512, 4096),
    }


def whole_language_model(name: str, device: str) -> Any:
    """With all its layers and its vocabulary, in bf16."""
    library, (kind, sizes) = importlib.import_module("transformers"), _WHOLE[name]
    torch.manual_seed(0)
    with torch.device(device):
        config = library.AutoConfig.for_model(kind, tie_word_embeddings=True, **sizes)
        return library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


_QWEN3: dict[str, Any] = {**_decoder(1024, 3072, 16, 8), "head_dim": 128}
_LLAMA = _decoder(2048, 8192, 32, 8)
_WHOLE = {
    "Qwen3-0.6B": ("qwen3", {**_QWEN3, "num_hidden_layers": 28}),
    "Llama-1B": ("llama", {**_LLAMA, "num_hidden_layers": 16, "vocab_size": 128256}),
}
_DEBERTA: dict[str, Any] = {
    **_decoder(768, 3072, 12, 12),
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
}

# fmt: off
MODELS = {
    "Qwen3-0.6B": _language("qwen3", 16, 1024, **_QWEN3),
    "Llama-1B": _language("llama", 16, 1024, **_LLAMA),
    "Gemma-2-2B": _language("gemma2", 16, 1024, **_decoder(2304, 9216, 8, 4)),
    "GPT-2": _language("gpt2", 32, 1024, vocab_size=50257),
    "T5-base": _language("t5", 32, 512, d_model=768, d_ff=3072, num_heads=12),
    "DeBERTa-v3": _language("deberta-v2", 32, 512, **_DEBERTA),
    "BERT": _language("bert", 64, 512),
    "Whisper encoder": Model("transformers", _whisper, lambda n: {"input_features": torch.randn(n, 80, 3000)}, 32),
    "ViT-B": _vision("timm", "vit_base_patch16_224", 128),
    "Swin-T": _vision("timm", "swin_tiny_patch4_window7_224", 256),
    "ConvNeXt-T": _vision("timm", "convnext_tiny", 256),
    "MLP-Mixer B/16": _vision("timm", "mixer_b16_224", 128),
    "EVA-02 B": _vision("timm", "eva02_base_patch14_224", 128),
    "EfficientNet-B0": _vision("timm", "efficientnet_b0", 256, channels_last=True),
    "VGG-16": _vision("torchvision", "vgg16", 128),
    "ResNet-50": _vision("torchvision", "resnet50", 128),
    "SD VAE decoder": Model("diffusers", _sd_vae, lambda n: {"z": torch.randn(n, 4, 64, 64)}, 4),
    "Wan VAE decoder": Model("diffusers", lambda module: _Decoding(module.AutoencoderKLWan()), lambda n: {"z": torch.randn(n, 16, 3, 60, 104)}, 1),
    "Flux": Model("diffusers", lambda module: module.FluxTransformer2DModel(num_layers=1, num_single_layers=2), _flux_inputs, 1),
    "Wan 1.3B": Model("diffusers", lambda module: module.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=2), _wan_inputs, 1),
}
# fmt: on
