"""The extractor of a model that has no detector and trains without images, on boxes and labels alone."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from aggnn.config import VisionSettings
from aggnn.model.regions import Regions
from aggnn.model.vision.base import FeatureMaps, ImageBatch, RegionExtractor, ResizeTransform


class NullExtractor(RegionExtractor):
    """Gives every region a single feature, which is zero."""

    feature_width = 1

    def __init__(self, settings: VisionSettings) -> None:
        super().__init__(settings, ResizeTransform(32))
        self.nothing = nn.Buffer(torch.zeros(1, 1))  # the name is a `state_dict` key

    def compute_feature_maps(self, pixels: Tensor) -> FeatureMaps:
        return {}

    def extract_roi_features(self, images: ImageBatch, regions: Regions) -> Regions:
        return replace(regions, features=self.nothing.expand(regions.boxes.shape[0], 1))
