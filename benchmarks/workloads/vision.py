"""Classifying images and detecting objects, with torchvision and timm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import Setup, Workload, trained_state, training

CLASSES = 1000


def _batch_shape(setup: Setup, batch: int) -> tuple[int, int, int, int]:
    return setup.size((batch, 3, 224, 224), (4, 3, 32, 32))


def train_resnet(setup: Setup) -> Workload:
    """ResNet-50 in channels last with SGD, from bytes that are normalized on the device."""
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, setup.size([3, 4, 6, 3], [1, 1, 1, 1]))
    model = setup.fuse(model.to(memory_format=torch.channels_last))
    pixels = torch.randint(256, _batch_shape(setup, 128), dtype=torch.uint8)
    labels = torch.randint(CLASSES, (len(pixels),))
    mean = 255 * torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    deviation = 255 * torch.tensor([0.229, 0.224, 0.225])[:, None, None]

    def compute_loss() -> Tensor:
        images = pixels.float().sub_(mean).div_(deviation)
        with setup.autocast():
            logits = model(images.contiguous(memory_format=torch.channels_last))
            return F.cross_entropy(logits, labels, label_smoothing=0.1)

    optimizer = setup.optimizer(
        torch.optim.SGD, model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4
    )
    return training(model, optimizer, compute_loss, max_norm=None)


def train_vit(setup: Setup) -> Workload:
    """ViT-B with stochastic depth, layer scale, mixup and a moving average of the weights."""
    from timm import create_model
    from timm.loss import SoftTargetCrossEntropy
    from timm.utils import ModelEmaV3

    sizes = setup.size({}, {"img_size": 32, "embed_dim": 32, "num_heads": 2, "depth": 2})
    model = create_model("vit_base_patch16_224", drop_path_rate=0.1, init_values=1e-4, **sizes)
    average = ModelEmaV3(model.to(setup.device), decay=0.999)
    model = setup.fuse(model)
    images = torch.randn(_batch_shape(setup, 64))
    labels = F.one_hot(torch.randint(CLASSES, (len(images),)), CLASSES)
    targets = 0.9 * labels + 0.1 / CLASSES
    criterion = SoftTargetCrossEntropy()

    def mix(batch: Tensor) -> Tensor:
        return 0.7 * batch + 0.3 * batch.flip(0)

    def compute_loss() -> Tensor:
        mixed_images, mixed_targets = mix(images), mix(targets)
        with setup.autocast():
            return criterion(model(mixed_images), mixed_targets)

    optimizer = setup.optimizer(torch.optim.AdamW, model.parameters(), lr=5e-4, weight_decay=0.05)
    train = training(model, optimizer, compute_loss)

    def step() -> list[Tensor]:
        outputs = train.step()
        average.update(model)
        return outputs

    return Workload(step, trained_state(model, average))


def detect(setup: Setup) -> Workload:
    """Mask R-CNN in fp32 on images of two sizes, with frozen batch norm as when pretrained."""
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
    from torchvision.ops import FrozenBatchNorm2d

    backbone = resnet_fpn_backbone(
        backbone_name=setup.size("resnet50", "resnet18"), weights=None, norm_layer=FrozenBatchNorm2d
    )
    sizes = setup.size({}, {"min_size": 32, "max_size": 64, "rpn_post_nms_top_n_test": 8})
    model = MaskRCNN(backbone, num_classes=91, box_detections_per_img=setup.size(20, 2), **sizes)
    with torch.no_grad():
        # A frozen norm normalizes nothing, so residual branches are damped to keep values in range.
        for name, norm in model.named_modules():
            if isinstance(norm, FrozenBatchNorm2d):
                norm.weight.normal_(0.2 if name.endswith("bn3") else 1.0, 0.05)
                norm.bias.normal_(0, 0.1)
        # Otherwise no box would score above the threshold, and the mask head would have no work.
        model.roi_heads.box_predictor.cls_score.bias[1] = 3
    model = setup.fuse(model.to(setup.device).eval())
    heights, width = setup.size(([480, 427, 480, 427], 640), ([32], 48))
    images = [torch.rand(3, height, width) for height in heights]

    def step() -> list[Tensor]:
        with torch.inference_mode():
            return [field for detections in model(images) for field in detections.values()]

    return Workload(step)


def _timm_step(
    setup: Setup, name: str, batch: int, layout: torch.memory_format, **settings: Any
) -> Workload:
    from timm import create_model

    model = setup.fuse(create_model(name, **settings).to(setup.device, memory_format=layout))
    images = torch.randn(_batch_shape(setup, batch)).contiguous(memory_format=layout)
    labels = torch.randint(CLASSES, (len(images),))

    def compute_loss() -> Tensor:
        with setup.autocast():
            return F.cross_entropy(model(images), labels, label_smoothing=0.1)

    return training(
        model, setup.optimizer(torch.optim.AdamW, model.parameters(), lr=1e-4), compute_loss
    )


def swin_step(setup: Setup) -> Workload:
    tiny = {"img_size": 32, "window_size": 4, "embed_dim": 12, "depths": (2, 2)}
    name, sizes = "swin_tiny_patch4_window7_224", setup.size({}, tiny)
    return _timm_step(setup, name, 64, torch.contiguous_format, drop_path_rate=0.2, **sizes)


def resnet_step(setup: Setup) -> Workload:
    sizes = setup.size({}, {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)})
    return _timm_step(setup, "resnet50", 96, torch.channels_last, **sizes)
