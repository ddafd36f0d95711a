"""Backbones from timm, and the pooling of box features from their feature maps."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torchvision.ops import roi_align, roi_pool

from aggnn.config import VisionSettings
from aggnn.errors import InputError, get_first_line
from aggnn.model.regions import Regions
from aggnn.model.vision.base import FeatureMaps, ImageBatch, RegionExtractor, ResizeTransform
from aggnn.model.vision.frozen import FrozenForward
from aggnn.model.vision.roi_align import roi_align_cpu

_CROP_MULTIPLE, _CROP_FILL = 32, 116  # without `vision.padding`, sides are rounded up to this multiple, with this gray
_TINY_CHANNELS = (3, 16, 32, 48)


class BackboneExtractor(RegionExtractor):
    """A backbone without a detector. A box's features are its pooled grid on each feature map."""

    def __init__(self, settings: VisionSettings, load_pretrained: bool) -> None:
        super().__init__(settings, ResizeTransform(settings.image_size))
        self.backbone = Backbone(settings, load_pretrained)
        self.feature_width = self.backbone.box_width
        self.has_static_backbone = settings.padding or self.backbone.fixed_size
        if load_pretrained:
            self.backbone.check_image_size()

    def freeze_weights(self, dtype: torch.dtype) -> None:
        network, *heads = self.eval().get_freezable_modules()
        if "forward" in vars(network) and dtype == self.frozen_dtype:
            return
        super().freeze_weights(dtype)
        side = self.settings.image_size if self.backbone.fixed_size else 2 * _CROP_MULTIPLE
        vars(network)["forward"] = FrozenForward(network, dtype, torch.zeros(1, 3, side, side, device=self.device))
        for head in heads:
            vars(head)["forward"] = FrozenForward(head, dtype)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._unfreeze_modules()
        return super().train(mode)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._unfreeze_modules()
        super()._load_from_state_dict(*arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._unfreeze_modules()
        return super()._apply(fn, recurse)

    def _unfreeze_modules(self) -> None:
        """Undo `freeze_weights`, before the weights change or move."""
        for module in self.get_freezable_modules():
            vars(module).pop("forward", None)

    def get_freezable_modules(self) -> list[nn.Module]:
        """Return the modules that `freeze_weights` accelerates, the backbone's network first."""
        return [self.backbone.network]

    def run_backbone(self, images: ImageBatch, network: Callable[[Tensor], FeatureMaps]) -> FeatureMaps:
        """Apply `network` to `images`. Without `vision.padding`, crop the input padding and zero-pad the maps."""
        if self.has_static_backbone:
            return network(images.pixels)
        pixels = pad(images.pixels, (0, 0, *(0, -self.transform.side % _CROP_MULTIPLE) * 2), value=_CROP_FILL)
        sides = [-(-pixels.shape[1] // reduction) for reduction in self.backbone.reductions]
        crops = (
            [(x + _CROP_MULTIPLE - 1) // _CROP_MULTIPLE * _CROP_MULTIPLE for x in xy] for xy in images.resized_sizes
        )
        groups, start = [], 0
        for (width, height), group in groupby(crops):
            count = len(list(group))
            maps = network(pixels[start : start + count].narrow(1, 0, height).narrow(2, 0, width)).values()
            groups.append([pad(x, (0, s - x.shape[3], 0, s - x.shape[2])) for x, s in zip(maps, sides, strict=True)])
            start += count
        return {str(level): torch.cat(maps) for level, maps in enumerate(zip(*groups, strict=True))}

    def compute_feature_maps(self, pixels: Tensor) -> FeatureMaps:
        return {str(level): feature_map for level, feature_map in enumerate(self.backbone(pixels))}

    def extract_roi_features(self, images: ImageBatch, regions: Regions) -> Regions:
        boxes = regions.boxes * self.settings.image_size
        image_indices = regions.image_indices % images.feature_maps["0"].shape[0]
        return replace(regions, features=self.compute_box_features(images, boxes, image_indices))

    def compute_box_features(self, images: ImageBatch, boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Compute the features [N, width] of `boxes` [N, 4], in pixels of the resized `images` at `image_indices`."""
        return self.backbone.pool_boxes(list(images.feature_maps.values()), boxes, image_indices)


class Backbone(nn.Module):
    """The network that `settings.backbone` names, with its input normalization.

    With `load_pretrained` and `settings.pretrained`, it downloads the published weights.
    """

    roi_align = staticmethod(roi_align_cpu)  # benchmarks replace it by torchvision's

    def __init__(self, settings: VisionSettings, load_pretrained: bool) -> None:
        super().__init__()
        self.settings = settings
        self.network: Any
        if settings.backbone == "tiny":
            self.network, self.channels, self.reductions = _TinyBackbone(settings), [_TINY_CHANNELS[-1]], [8]
            mean, deviation = (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)
        else:
            self.network = _create_timm_network(settings, load_pretrained)
            self.channels, self.reductions = self.network.feature_info.channels(), self.network.feature_info.reduction()
            mean, deviation = self.network.pretrained_cfg["mean"], self.network.pretrained_cfg["std"]
        self.mean, self.deviation = nn.Buffer(255 * torch.tensor(mean)), nn.Buffer(255 * torch.tensor(deviation))
        self.network.to(memory_format=torch.channels_last)
        self.fixed_size = getattr(self.network, "pretrained_cfg", {}).get("fixed_input_size", False)
        self.box_width = sum(self.channels) * settings.grid**2

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A pretrained network stays in evaluation mode: small batches would degrade its statistics."""
        return super().train(mode and not self.settings.pretrained and next(self.parameters()).requires_grad)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Compute one map [B, channels, S / reduction, S / reduction] for each reduction from `ImageBatch.pixels`."""
        pixels = pixels.to(self.mean.device, non_blocking=True)
        maps = self.network(((pixels - self.mean) / self.deviation).permute(0, 3, 1, 2))
        is_nhwc = getattr(self.network, "output_fmt", None) == "NHWC"
        return [feature_map.permute(0, 3, 1, 2) if is_nhwc else feature_map for feature_map in maps]

    @torch.no_grad()
    def check_image_size(self) -> None:
        """Raise `InputError` if the network fails on `vision.image_size`, as one with attention windows can."""
        side, was_training = self.settings.image_size, self.training
        try:
            self.eval()(torch.zeros(1, side, side, 3, dtype=torch.uint8))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise _build_image_size_error(self.settings, self.network, error) from None
        self.train(was_training)

    def pool_boxes(self, maps: list[Tensor], boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Pool `boxes` [N, 4], in input pixels of the images at `image_indices` [N], from `maps`: [N, box_width]."""
        rois = torch.cat([image_indices[:, None], boxes], 1)
        grid, features = self.settings.grid, []
        with torch.autocast(boxes.device.type, enabled=False):  # half precision cannot represent the coordinates
            for feature_map, reduction in zip(maps, self.reductions, strict=True):
                if self.settings.pooling == "max":
                    pooled = roi_pool(feature_map.float(), rois, grid, 1 / reduction)
                elif boxes.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_exporting()):
                    pooled = self.roi_align(feature_map.float(), boxes.float() / reduction, image_indices, grid)
                else:
                    pooled = roi_align(feature_map.float(), rois, grid, 1 / reduction, aligned=True)
                features.append(pooled.flatten(1))
        return features[0] if len(features) == 1 else torch.cat(features, 1)


class _TinyBackbone(nn.Sequential):
    """Five convolutions that learn the shapes dataset from random weights. No layer mixes the images of a batch."""

    def __init__(self, settings: VisionSettings) -> None:
        if settings.pretrained:
            raise InputError("the tiny backbone has no pretrained weights; set vision.pretrained = false")
        width = _TINY_CHANNELS[-1]
        specs = [*((a, b, 2, 1) for a, b in pairwise(_TINY_CHANNELS)), (width, width, 1, 1), (width, width, 1, 2)]
        layers: list[nn.Module] = []
        for in_channels, out_channels, stride, dilation in specs:
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride, dilation, dilation, bias=False)
            # One group for each channel: with larger groups, learning the colors takes many times as long.
            layers += [convolution, nn.GroupNorm(out_channels, out_channels), nn.ReLU(inplace=True)]
        super().__init__(*layers)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return [super().forward(pixels)]


def _create_timm_network(settings: VisionSettings, load_pretrained: bool) -> Any:
    """Create the timm feature network `settings.backbone`, with the maps nearest to `settings.reductions`."""
    import timm

    name = settings.backbone
    if not timm.is_model(name):
        raise InputError(f"unknown backbone {name!r}; choose one of timm.list_models(), such as resnet50")
    try:
        with torch.device("meta"):
            probe: Any = timm.create_model(name, features_only=True)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"backbone {name!r} provides no feature maps ({error}); choose another") from None
    # Select the last map of the nearest available reduction. Some networks, such as VGG, take no `output_stride`.
    index_by_reduction = dict(zip(probe.feature_info.reduction(), probe.feature_info.out_indices, strict=True))
    nearest = (min(index_by_reduction, key=lambda x: abs(math.log(x / target))) for target in settings.reductions)
    out_indices = sorted({index_by_reduction[reduction] for reduction in nearest})
    create_network = partial(timm.create_model, name, features_only=True, out_indices=out_indices)
    if probe.pretrained_cfg.get("fixed_input_size"):
        create_network = partial(create_network, img_size=settings.image_size)
        try:
            with torch.device("meta"):
                create_network()
        except (RuntimeError, AssertionError, ValueError) as error:
            raise _build_image_size_error(settings, probe, error) from None
    if not (load_pretrained and settings.pretrained):
        return create_network()
    try:
        return create_network(pretrained=True)
    except Exception as error:  # the hub client, its HTTP library and safetensors each have their own exception types
        raise InputError(
            f"cannot download the pretrained weights of {name!r} from huggingface.co ({get_first_line(error)}); "
            "check the connection, or fill the Hugging Face cache on a machine that has one"
        ) from None


def _build_image_size_error(settings: VisionSettings, network: Any, error: Exception) -> InputError:
    return InputError(
        f"backbone {settings.backbone!r} does not support vision.image_size = {settings.image_size} "
        f"({get_first_line(error)}); use a multiple of {network.pretrained_cfg['input_size'][-1]}, or another backbone"
    )
