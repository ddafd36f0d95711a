"""Construction of timm backbones."""

import pytest
import torch
from msgspec.structs import replace
from PIL import Image

from aggnn.config import VisionSettings
from aggnn.errors import InputError
from aggnn.model.vision.backbone import Backbone
from aggnn.model.vision.base import ResizeTransform

SETTINGS = VisionSettings(image_size=64, grid=2)


@pytest.mark.parametrize(
    ("name", "reductions", "channels"),
    [("resnet18", (16, 32), [256, 512]), ("test_vit", (16,), [64]), ("swin_tiny_patch4_window7_224", (16,), [384])],
)
def test_feature_maps_are_selected_by_reduction(name, reductions, channels):
    backbone = Backbone(replace(SETTINGS, backbone=name, reductions=reductions), load_pretrained=False).eval()
    maps = backbone(ResizeTransform(64).stack_images([Image.new("RGB", (64, 40))], [(64, 40)]).pixels)
    assert [list(m.shape) for m in maps] == [
        [1, c, 64 // r, 64 // r] for c, r in zip(channels, reductions, strict=True)
    ]
    features = backbone.pool_boxes(maps, torch.tensor([[1.0, 2, 30, 40]]), torch.tensor([0]))
    assert features.shape == (1, backbone.box_width)


def test_pretrained_backbone_stays_in_eval_mode():
    backbone = Backbone(replace(SETTINGS, backbone="test_resnet"), load_pretrained=False).train()
    assert not any(module.training for module in backbone.modules())


def test_single_scale_backbone_uses_one_feature_map():
    assert Backbone(replace(SETTINGS, backbone="test_vit", reductions=(16, 32)), load_pretrained=False).reductions == [
        16
    ]


@pytest.mark.parametrize("name, side", [("maxvit_pico_rw_256", 80), ("test_vit", 40)])
def test_backbone_rejects_unsupported_image_size(name, side):
    with pytest.raises(InputError, match=rf"^backbone '{name}' does not support vision.image_size = {side} .*$"):
        Backbone(replace(SETTINGS, backbone=name, image_size=side), load_pretrained=False).check_image_size()


@pytest.mark.parametrize("failure", [type("RemoteProtocolError", (Exception,), {})("peer closed\nmore"), EOFError()])
def test_failed_download_raises_one_line_error(failure, monkeypatch):
    def fail_download(*args, **kwargs):
        raise failure

    monkeypatch.setattr("timm.models._builder.load_pretrained", fail_download)
    with pytest.raises(InputError, match=r"^cannot download .* \((peer closed|EOFError)\); check the connection.*$"):
        Backbone(replace(SETTINGS, backbone="test_resnet"), load_pretrained=True)


def test_backbone_rejects_unknown_name():
    with pytest.raises(InputError, match="unknown backbone 'resnet19'"):
        Backbone(replace(SETTINGS, backbone="resnet19"), load_pretrained=False)
