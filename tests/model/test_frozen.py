"""The inference-only forms of backbones and of RoIAlign."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision.ops import roi_align

from aggnn.config import VisionSettings
from aggnn.model.regions import Boxes
from aggnn.model.vision.backbone import BackboneExtractor
from aggnn.model.vision.frozen import FrozenForward, _find_foldable_norms
from aggnn.model.vision.roi_align import roi_align_cpu
from aggnn.runtime.device_config import DeviceConfig


def randomize_batch_norms(module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
                tensor.uniform_(0.5, 1.5)
    return module.eval()


def make_extractor(backbone, **settings):
    torch.manual_seed(0)
    return randomize_batch_norms(
        BackboneExtractor(VisionSettings(backbone, image_size=96, grid=2, **settings), load_pretrained=False)
    )


@torch.no_grad()
@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet", "test_byobnet", "test_convnext", "test_vit"])
def test_frozen_backbone_matches_unfrozen_feature_maps(backbone):
    model, pixels = make_extractor(backbone), torch.randint(256, (2, 96, 96, 3), dtype=torch.uint8)
    expected = model.compute_feature_maps(pixels)["0"]
    for dtype, tolerance in (torch.float32, 1e-5), (torch.bfloat16, 0.05):
        model.freeze_weights(dtype)
        assert torch.dist(model.compute_feature_maps(pixels)["0"], expected) < tolerance * expected.norm()
    assert torch.equal(model.train().eval().compute_feature_maps(pixels)["0"], expected)


@torch.no_grad()
def test_batch_norm_is_folded_only_if_it_is_the_only_reader():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolutions = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(2))
            self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(2))

        def forward(self, x):
            shared = self.convolutions[1](self.norms[0](self.convolutions[0](x)))
            return self.norms[1](shared) + shared

    network, x = randomize_batch_norms(Network()), torch.rand(1, 3, 4, 4)
    assert _find_foldable_norms(network, x) == {network.convolutions[0]: network.norms[0]}
    torch.testing.assert_close(FrozenForward(network, torch.float32, x)(x), network(x))


@torch.no_grad()
def test_unpadded_features_are_independent_of_the_batch():
    model, sizes, input_shapes = make_extractor("test_resnet", padding=False), [(96, 20), (96, 30), (50, 96)], []
    images = [Image.effect_noise(size, 60).convert("RGB") for size in sizes]
    boxes = [Boxes.from_arrays([[3.0, 4, 40, 20]], size) for size in sizes]
    with model.backbone.register_forward_pre_hook(lambda _, inputs: input_shapes.append(tuple(inputs[0].shape[:3]))):
        batched = model.extract_regions(model.transform.stack_images(images, sizes), boxes).features
    assert input_shapes == [(2, 32, 96), (1, 96, 64)]
    for row, image, image_boxes in zip(batched, images, boxes, strict=True):
        torch.testing.assert_close(
            model.extract_regions(model.transform.stack_images([image], [image_boxes.size]), [image_boxes]).features[0],
            row,
        )


@given(st.integers(0, 99), st.integers(0, 9), st.integers(1, 7), st.integers(1, 20))
def test_roi_align_cpu_matches_torchvision(seed, count, grid, height):
    torch.manual_seed(seed)
    maps, starts, image_indices = (
        torch.randn(2, 3, height, 11),
        torch.rand(count, 2) * 14 - 2,
        torch.randint(2, (count,)),
    )
    boxes = torch.cat([starts, starts + 15 * torch.rand(count, 2) ** 3 * (torch.rand(count, 2) > 0.1)], 1)
    expected = roi_align(maps, torch.cat([image_indices[:, None], boxes], 1), grid, aligned=True)
    torch.testing.assert_close(roi_align_cpu(maps, boxes, image_indices, grid), expected)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_frozen_dtype_depends_on_hardware_setting_and_precision(has_bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert DeviceConfig.from_options("cpu").get_frozen_dtype(True) == (torch.bfloat16 if has_bf16 else torch.float32)
    assert (
        DeviceConfig.from_options("cpu").get_frozen_dtype(False)
        == DeviceConfig.from_options("cpu", "fp32").get_frozen_dtype(True)
        == torch.float32
    )
    assert DeviceConfig.from_options("cpu", "bf16").get_frozen_dtype(False) == torch.bfloat16


@torch.no_grad()
def test_load_state_dict_replaces_frozen_weights():
    model, other = make_extractor("test_resnet"), randomize_batch_norms(make_extractor("test_resnet"))
    pixels = torch.randint(256, (1, 96, 96, 3)).byte()
    model.freeze_weights(torch.float32)
    model.load_state_dict(other.state_dict())
    model.freeze_weights(torch.float32)
    torch.testing.assert_close(
        model.compute_feature_maps(pixels), other.compute_feature_maps(pixels), rtol=1e-4, atol=1e-2
    )
