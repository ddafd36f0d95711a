"""A frozen OWL-ViT or OWLv2 detector, with a trainable adapter on its class scores."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from aggnn.config import VisionSettings
from aggnn.model.dropout import Dropout
from aggnn.model.nms import apply_nms
from aggnn.model.novel_classes import NovelClasses
from aggnn.model.regions import Boxes, BoxSlots, Regions, encode_box_geometry
from aggnn.model.vision.base import FeatureMaps, ImageBatch, OpenVocabularyDetector, ResizeTransform, StaticDetector
from aggnn.model.vision.owl_files import OwlFiles
from aggnn.model.vision.owl_network import OwlClassHead, OwlImageEncoder
from aggnn.runtime.device_config import DeviceConfig
from aggnn.structures.boxes import compute_box_iou, compute_box_sizes

# The IoU thresholds, the IoU weight and the token norm were chosen on held-out training images of VRD.
_CANDIDATE_COUNT = 128  # tokens that may become detections. They cover 91% of the annotated boxes, and all tokens 94%
_PRE_NMS_TOP_K = 256  # pairs of a candidate and a class
_NMS_IOU = 0.5
_MATCH_IOU = 0.5  # the minimum at which a candidate can match a target
_IOU_WEIGHT = 16.0  # relative to a token's logit, in the weights of `pool_tokens`
_ADAPTER_HIDDEN, _ADAPTER_DROPOUT = 128, 0.3
_TOKEN_NORM = 12.0  # in the adapter, so that one learning rate suits any width


class OwlDetector(StaticDetector, OpenVocabularyDetector):
    """The detector `settings.detector_name` for `class_names`, of which the first is the background.

    Its `state_dict` has only the queries and the adapter. The pretrained weights are loaded from `files` on first use.
    With `load_pretrained` it encodes the queries; otherwise the caller loads a `state_dict`.
    """

    cached_map_names = ("candidates", "candidate_boxes")
    _novel_classes: NovelClasses | None = None

    def __init__(self, settings: VisionSettings, class_names: Sequence[str], load_pretrained: bool) -> None:
        self.files = files = OwlFiles(settings)
        config, names = files.vision_config, class_names[1:]
        super().__init__(settings, ResizeTransform(config.image_size, files.model_type == "owlvit", (0, 0, 0)))
        self.feature_width, self.evidence_width = config.hidden_size, len(names)
        self._query_cache: dict[str, Tensor] = {}
        self._get_image_encoder = lru_cache(1)(lambda device, dtype: OwlImageEncoder(files, device, dtype))
        self._get_class_head = lru_cache(1)(lambda device: OwlClassHead(files, device, _CANDIDATE_COUNT))
        placeholder = torch.zeros(len(names), self._get_class_head(torch.device("cpu")).text_width)
        self.queries = nn.Buffer(files.encode_queries(names) if load_pretrained else placeholder)  # [C - 1, text width]
        self.adapter = _Adapter(self.feature_width, len(names))

    @property
    def class_bias(self) -> Tensor:
        return self.adapter.by_class.bias

    def embed_novel_classes(self, names: Sequence[str]) -> NovelClasses:
        if missing := [name for name in names if name not in self._query_cache]:
            with torch.inference_mode(False):
                self._query_cache |= dict(zip(missing, self.files.encode_queries(missing), strict=True))
        queries = torch.stack([self._query_cache[name] for name in names])
        return NovelClasses.from_queries(queries.to(self.device), self.queries)

    def attach_novel_classes(self, novel_classes: NovelClasses) -> Self:
        detector = copy.copy(self)
        detector._novel_classes = novel_classes
        return detector

    def select_frozen_dtype(self, device_config: DeviceConfig) -> torch.dtype:
        """On a GPU, return fp16 for bf16: it is as fast, does not overflow in this network, and has 3 more bits."""
        dtype = super().select_frozen_dtype(device_config)
        return torch.float16 if device_config.device.type == "cuda" and dtype == torch.bfloat16 else dtype

    def get_cache_key_tensors(self) -> list[Tensor]:
        return []  # the digest and the class names suffice, and the queries' rounding depends on the thread count

    def compute_feature_maps(self, pixels: Tensor) -> FeatureMaps:
        """Compute every patch's token, box and logits, and the tokens and boxes of the best-scoring patches."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            tokens, boxes = self._get_image_encoder(self.device, self.frozen_dtype)(pixels)
            logits = self._compute_logits(tokens)
        best = logits.amax(2).topk(min(_CANDIDATE_COUNT, logits.shape[1])).indices[..., None]
        candidates = {"candidates": tokens.take_along_dim(best, 1), "candidate_boxes": boxes.take_along_dim(best, 1)}
        return {"tokens": tokens, "boxes": boxes, "logits": logits} | candidates

    def extract_roi_features(self, images: ImageBatch, regions: Regions) -> Regions:
        tokens, token_boxes, logits = (images.feature_maps[name] for name in ("tokens", "boxes", "logits"))
        if not regions.boxes.shape[0]:
            return replace(regions, features=tokens[0, :0], evidence=logits[0, :0])
        boxes = regions.boxes / self.transform.get_canvas_extents(regions.extents).repeat(1, 2)
        boxes = boxes[regions.get_padded_indices()[0][: tokens.shape[0]]]
        with torch.autocast(self.device.type, enabled=False):
            features, evidence = pool_tokens(boxes, tokens, token_boxes, logits)
        index = regions.image_indices % tokens.shape[0], regions.slots
        return replace(regions, features=features[index], evidence=evidence[index])

    def detect_static(
        self, feature_maps: FeatureMaps, sizes: Tensor, slot_count: int | None = None
    ) -> tuple[BoxSlots, Tensor, Tensor]:
        """Apply NMS to the best pairs of a candidate and a class. Detections keep the adapter's labels and scores."""
        tokens, boxes, raw_logits, adapted = self._score_candidates(feature_maps, sizes := sizes.float())
        images, class_count = torch.arange(tokens.shape[0], device=self.device)[:, None], adapted.shape[2]
        logits, indices = adapted.flatten(1).topk(min(_PRE_NMS_TOP_K, adapted.shape[1] * class_count))
        rows, labels, scores = indices // class_count, indices % class_count + 1, logits.sigmoid()
        boxes, slot_count = boxes[images, rows], min(slot_count or self.settings.detections, logits.shape[1])
        has_area = compute_box_sizes(boxes).amin(2) > 1e-3
        selected, valid = apply_nms(boxes, labels, scores.where(has_area, -1), _NMS_IOU, slot_count)
        rows, boxes, labels, scores = (x[images, selected] for x in (rows, boxes, labels, scores))
        slots = BoxSlots(boxes * sizes.repeat(1, 2)[:, None], labels, scores, valid)
        return slots, tokens[images, rows], raw_logits[images, rows].log_softmax(2)

    def compute_losses(self, images: ImageBatch, targets: Sequence[Boxes], annotated: Tensor) -> dict[str, Tensor]:
        """Match each of `targets` to the candidate with the best sum of IoU and logit, and compute the adapter's loss.

        A class that is not `annotated` has a loss only at its pseudo-labels, whose scores are soft targets.
        """
        device, sizes = self.device, torch.tensor(images.sizes, device=self.device)
        _, boxes, raw_logits, logits = self._score_candidates(images.feature_maps, sizes)
        labels, weights = torch.zeros_like(logits), annotated[1:].float().expand_as(logits).clone()
        for image, target in enumerate(targets):
            classes = target.labels.to(device) - 1
            iou = compute_box_iou((target.clip_to_image() / torch.tensor(target.size * 2)).to(device), boxes[image])
            # A pseudo-label matches by IoU alone.
            affinity = raw_logits[image].T[classes] * (annotated[classes + 1, None] > 0)
            quality, matches = (affinity + 4 * iou).where(iou >= _MATCH_IOU, -torch.inf).max(1)
            is_matched = quality.isfinite().float()
            labels[image].index_put_((matches, classes), is_matched * target.scores.to(device), accumulate=True)
            weights[image].index_put_((matches, classes), is_matched, accumulate=True)
        labels, weights = labels.clamp(max=1), weights.clamp(max=1)
        loss = functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
        return {"detection_label": loss / (8 * len(targets))}

    def _score_candidates(self, feature_maps: FeatureMaps, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the candidates' tokens, their boxes as fractions of `sizes` [B, 2], and raw and adapted logits."""
        tokens, boxes = (feature_maps[name].to(self.device).float() for name in self.cached_map_names)
        extents = sizes / sizes.amax(1, keepdim=True)
        with torch.autocast(self.device.type, enabled=False):
            boxes = (boxes * (self.transform.get_canvas_extents(extents) / extents).repeat(1, 2)[:, None]).clamp(0, 1)
            logits = self._compute_logits(tokens)
            return tokens, boxes, logits, self.adapter(tokens, boxes, logits, self._novel_classes)

    def _compute_logits(self, tokens: Tensor) -> Tensor:
        """Compute the pretrained logits of `tokens` [..., width] for the known and the novel classes."""
        queries = (
            self.queries if self._novel_classes is None else torch.cat([self.queries, self._novel_classes.queries])
        )
        return self._get_class_head(self.device)(tokens, queries)


def pool_tokens(boxes: Tensor, tokens: Tensor, token_boxes: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the features and the evidence of `boxes` from the tokens whose predicted boxes overlap them most.

    Args:
        boxes: [..., n, 4], as fractions of the input square.
        tokens: [..., T, width].
        token_boxes: [..., T, 4], in the same unit.
        logits: [..., T, C - 1].

    Returns:
        The features [..., n, width] and the label log-probabilities [..., n, C - 1].
    """
    iou_logits = _IOU_WEIGHT * compute_box_iou(boxes, token_boxes.clamp(0, 1))
    max_logits = logits.amax(-1, keepdim=True)
    weights = (iou_logits + max_logits.mT).softmax(-1)
    # The log-sum-exp of `logits + iou_logits` over the tokens, as a matmul, so that no [n, T, C] tensor is allocated.
    return weights @ tokens, (weights @ (logits - max_logits).exp()).clamp(min=1e-12).log().log_softmax(-1)


class _Adapter(nn.Module):
    """A residual on the class logits that learns which objects the dataset annotates and how. It starts at zero."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.dropout = Dropout(_ADAPTER_DROPOUT)
        self.hidden = nn.Linear(width + 7, _ADAPTER_HIDDEN)
        self.by_class = nn.Linear(width + _ADAPTER_HIDDEN, class_count)
        self.shared = nn.Linear(_ADAPTER_HIDDEN, 2)  # a gain and a shift for all classes
        for parameter in (*self.by_class.parameters(), *self.shared.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, boxes: Tensor, logits: Tensor, novel_classes: NovelClasses | None) -> Tensor:
        """Adapt the `logits` [..., classes] of `tokens` [..., width] that have `boxes` [..., 4]."""
        width = tokens.shape[-1]
        tokens = self.dropout(functional.layer_norm(tokens, (width,))) * (_TOKEN_NORM / width**0.5)
        inputs = torch.cat([tokens, 2 * encode_box_geometry(boxes), logits.amax(-1, keepdim=True) + 2], -1)
        hidden = self.hidden(inputs).relu()
        gain, shift = self.shared(hidden).split(1, -1)
        by_class = self.by_class(torch.cat([tokens, hidden], -1))
        if novel_classes is not None:
            by_class = torch.cat([by_class, novel_classes.interpolate_values(by_class, first_label=1)], -1)
        return logits + gain * (logits + 3) / 4 + shift + by_class
