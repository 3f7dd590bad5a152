"""Small networks of the four families. Each takes an image shape and a class count."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import nn

from trojbench.models import small
from trojbench.toolkit.pictures import Shape


def mlp(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 100), nn.ReLU(), nn.Linear(100, classes))


def deep_mlp(shape: Shape, classes: int) -> nn.Module:
    def hidden(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.GELU()]

    layers = [*hidden(math.prod(shape), 128), *hidden(128, 128), *hidden(128, 64)]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(64, classes))


def lenet5(shape: Shape, classes: int) -> nn.Module:
    return small.lenet5(classes, shape[0], shape[1:])


def vgg6(shape: Shape, classes: int) -> nn.Module:
    pool = nn.MaxPool2d(2, ceil_mode=True)
    features = [*_stage(shape[0], 16), pool, *_stage(16, 32), pool, *_stage(32, 48), *_stage(48, 48), pool]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(48 * 16, 64), nn.ReLU(), nn.Linear(64, classes))


def dropout_cnn(shape: Shape, classes: int) -> nn.Module:
    """The kind that tutorials build: no padding and no BatchNorm."""
    side = ((shape[1] - 2) // 2 - 2) // 2
    features = [nn.Conv2d(shape[0], 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 48, 3), nn.ReLU()]
    head = [nn.Dropout(0.25), nn.Linear(48 * side**2, 64), nn.ReLU(), nn.Linear(64, classes)]
    return nn.Sequential(*features, nn.MaxPool2d(2), nn.Flatten(), *head)


def resnet8(shape: Shape, classes: int) -> nn.Module:
    """Max-pooling between its stages, as in ResNet9."""
    pool = nn.MaxPool2d(2, ceil_mode=True)
    features = [*_stage(shape[0], 16), pool, small.Residual(16), pool, *_stage(16, 32), small.Residual(32), pool]
    return nn.Sequential(*features, *_stage(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def strided_resnet(shape: Shape, classes: int) -> nn.Module:
    """He et al.'s blocks, with strides and projected shortcuts."""
    from timm.models.resnet import BasicBlock, downsample_conv

    widths = pairwise((16, 16, 32, 64))
    blocks = [BasicBlock(inputs, outputs, 2, downsample_conv(inputs, outputs, 1, 2)) for inputs, outputs in widths]
    return nn.Sequential(*_stage(shape[0], 16), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def vit(shape: Shape, classes: int) -> nn.Module:
    """4x4 patches and a class token."""
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(shape[1:], 4, shape[0], classes, embed_dim=32, depth=2, num_heads=2, mlp_ratio=2)


def coarse_vit(shape: Shape, classes: int) -> nn.Module:
    """Sixteen large patches, averaged at the end."""
    from timm.models.vision_transformer import VisionTransformer

    patch = shape[1] // 4
    return VisionTransformer(
        shape[1:], patch, shape[0], classes, "avg", embed_dim=48, depth=3, num_heads=3, mlp_ratio=2
    )


def tanh_mlp(shape: Shape, classes: int) -> nn.Module:
    hidden = [nn.Linear(math.prod(shape), 160), nn.Tanh(), nn.Dropout(0.1), nn.Linear(160, 80), nn.Tanh()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(80, classes))


def strided_cnn(shape: Shape, classes: int) -> nn.Module:
    """No pooling, and GroupNorm."""

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.LeakyReLU(0.1)]

    features = [*stage(shape[0], 16), *stage(16, 32), *stage(32, 64)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(64 * 16, classes))


def preact_resnet(shape: Shape, classes: int) -> nn.Module:
    """Pre-activation blocks after a strided stem."""
    from timm.layers import BatchNormAct2d, create_conv2d
    from timm.models.resnetv2 import DownsampleConv, PreActBasic

    layers: dict[str, Any] = {"conv_layer": create_conv2d, "norm_layer": BatchNormAct2d, "proj_layer": DownsampleConv}
    blocks = [PreActBasic(inputs, outputs, stride=2, **layers) for inputs, outputs in pairwise((16, 32, 48))]
    head = [BatchNormAct2d(48), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, classes)]
    return nn.Sequential(nn.Conv2d(shape[0], 16, 3, 2, 1), *blocks, *head)


def shallow_vit(shape: Shape, classes: int) -> nn.Module:
    """Sixteen large patches, two wide blocks and a class token."""
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(
        shape[1:], shape[1] // 4, shape[0], classes, embed_dim=64, depth=2, num_heads=2, mlp_ratio=1
    )


def layernorm_mlp(shape: Shape, classes: int) -> nn.Module:
    def hidden(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.SiLU()]

    return nn.Sequential(nn.Flatten(), *hidden(math.prod(shape), 144), *hidden(144, 96), nn.Linear(96, classes))


def elu_cnn(shape: Shape, classes: int) -> nn.Module:
    """Average pooling, and no normalisation."""
    first = [nn.Conv2d(shape[0], 16, 5, 2, 2), nn.ELU()]
    features = [nn.Conv2d(16, 32, 3, padding=1), nn.ELU(), nn.AvgPool2d(2), nn.Conv2d(32, 32, 3, 2, 1), nn.ELU()]
    return nn.Sequential(*first, *features, nn.Flatten(), nn.Linear(32 * 16, 96), nn.ELU(), nn.Linear(96, classes))


def bottleneck_resnet(shape: Shape, classes: int) -> nn.Module:
    """ResNet50's blocks, after a strided stem."""
    from timm.models.resnet import Bottleneck, downsample_conv

    widths = pairwise((16, 48, 96))
    blocks = [Bottleneck(inputs, outputs // 4, 2, downsample_conv(inputs, outputs, 1, 2)) for inputs, outputs in widths]
    stem = [nn.Conv2d(shape[0], 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, classes))


def hybrid_vit(shape: Shape, classes: int) -> nn.Module:
    """Sixteen tokens from two strided convolutions."""
    from timm.models.vision_transformer import VisionTransformer

    stem = [nn.Conv2d(shape[0], 16, 3, 2, 1), nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 32, 3, 2, 1), nn.GELU()]
    missing = 8 - math.ceil(shape[1] / 4)
    blocks = VisionTransformer(8, 2, 32, classes, "avg", embed_dim=48, depth=2, num_heads=2, mlp_ratio=1)
    return nn.Sequential(*stem, nn.ZeroPad2d((0, missing, 0, missing)), blocks)


def narrow_mlp(shape: Shape, classes: int) -> nn.Module:
    hidden = [nn.Dropout(0.1), nn.Linear(math.prod(shape), 96), nn.PReLU(), nn.Linear(96, 48), nn.PReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(48, classes))


def max_pooled_cnn(shape: Shape, classes: int) -> nn.Module:
    """BatchNorm, and each channel's maximum at the end."""
    stem = [nn.Conv2d(shape[0], 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU()]
    features = [*stem, *_stage(16, 24), nn.MaxPool2d(2), *_stage(24, 48), nn.AdaptiveMaxPool2d(1)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(48, classes))


def se_resnet(shape: Shape, classes: int) -> nn.Module:
    """Blocks with squeeze and excitation, after a strided stem."""
    from timm.layers import SEModule
    from timm.models.resnet import BasicBlock, downsample_conv

    blocks = [
        BasicBlock(inputs, outputs, 2, downsample_conv(inputs, outputs, 1, 2), attn_layer=SEModule)
        for inputs, outputs in pairwise((16, 32, 48))
    ]
    stem = [nn.Conv2d(shape[0], 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, classes))


def gated_vit(shape: Shape, classes: int) -> nn.Module:
    """Sixteen large patches, normalised queries and keys, and gated MLPs."""
    from timm.layers import SwiGLU
    from timm.models.vision_transformer import VisionTransformer

    options: dict[str, Any] = {"embed_dim": 48, "depth": 2, "num_heads": 2, "mlp_ratio": 1, "qk_norm": True}
    return VisionTransformer(shape[1:], shape[1] // 4, shape[0], classes, "avg", mlp_layer=SwiGLU, **options)


def mish_mlp(shape: Shape, classes: int) -> nn.Module:
    first = [nn.Linear(math.prod(shape), 112), nn.Mish(), nn.BatchNorm1d(112)]
    return nn.Sequential(nn.Flatten(), *first, nn.Linear(112, 112), nn.Mish(), nn.Linear(112, classes))


def dilated_cnn(shape: Shape, classes: int) -> nn.Module:
    """BatchNorm, a dilated layer, and a 2x2 map at the end."""
    stem = [nn.Conv2d(shape[0], 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()]
    dilated = [nn.Conv2d(16, 32, 3, 2, 2, dilation=2), nn.BatchNorm2d(32), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * 32, classes)]
    return nn.Sequential(*stem, *dilated, *_stage(32, 32), *head)


def silu_resnet(shape: Shape, classes: int) -> nn.Module:
    """SiLU, and shortcuts that pool before they project, as in ResNet-D."""
    from timm.models.resnet import BasicBlock, downsample_avg

    blocks = [
        BasicBlock(inputs, outputs, 2, downsample_avg(inputs, outputs, 1, 2), act_layer=nn.SiLU)
        for inputs, outputs in pairwise((16, 24, 48))
    ]
    stem = [nn.Conv2d(shape[0], 16, 3, 2, 1), nn.BatchNorm2d(16), nn.SiLU()]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, classes))


def scaled_vit(shape: Shape, classes: int) -> nn.Module:
    """Sixteen large patches, LayerScale and four heads."""
    from timm.models.vision_transformer import VisionTransformer

    options: dict[str, Any] = {"embed_dim": 64, "depth": 2, "num_heads": 4, "mlp_ratio": 1, "init_values": 0.5}
    return VisionTransformer(shape[1:], shape[1] // 4, shape[0], classes, pre_norm=True, **options)


def _stage(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]


NETWORKS: dict[str, Callable[[Shape, int], nn.Module]] = {
    build.__name__: build
    for family in (
        (mlp, deep_mlp, tanh_mlp, layernorm_mlp, narrow_mlp, mish_mlp),
        (lenet5, vgg6, dropout_cnn, strided_cnn, elu_cnn, max_pooled_cnn, dilated_cnn),
        (resnet8, strided_resnet, preact_resnet, bottleneck_resnet, se_resnet, silu_resnet),
        (vit, coarse_vit, shallow_vit, hybrid_vit, gated_vit, scaled_vit),
    )
    for build in family
}
