"""Faster R-CNN from torchvision's components. It keeps box coordinates in fp32 and returns its sampled proposals."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads, fastrcnn_loss
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import batched_nms, clip_boxes_to_image

from aggnn.config import VisionSettings
from aggnn.model.labels import select_foreground_labels
from aggnn.model.regions import Boxes, pack_boxes
from aggnn.model.vision.backbone import BackboneExtractor
from aggnn.model.vision.base import Detections, ImageBatch, ProposalDetector, ProposalSamples
from aggnn.structures.boxes import compute_box_iou, compute_box_sizes

_ANCHOR_SIDES = (1 / 18, 1 / 9, 2 / 9, 4 / 9, 8 / 9)  # as fractions of the image size: 33 to 526 pixels of 592
_MIN_SCORE, _MIN_PSEUDO_LABEL_SCORE = 0.01, 0.25
_MATCH_IOU, _NMS_IOU = 0.5, 0.3


class FasterRCNN(BackboneExtractor, ProposalDetector):
    """A two-stage detector for `class_count` classes, including the background, on the backbone's first map."""

    has_mlp = True

    def __init__(self, settings: VisionSettings, class_count: int, load_pretrained: bool) -> None:
        super().__init__(settings, load_pretrained)
        self.feature_width, proposal_count = settings.features, settings.proposals
        anchors = AnchorGenerator((tuple(side * settings.image_size for side in _ANCHOR_SIDES),), ((0.5, 1.0, 2.0),))
        head = _ProposalHead(self.backbone.channels[0], anchors.num_anchors_per_location()[0])
        head.to(memory_format=torch.channels_last)  # like the feature map; otherwise each call copies the weights
        self.proposer = RegionProposalNetwork(
            anchors,
            head,
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 8 * proposal_count, "testing": 8 * proposal_count},
            post_nms_top_n={"training": 4 * proposal_count, "testing": proposal_count},
            nms_thresh=0.7,
        )
        self.mlp = TwoMLPHead(self.backbone.box_width, settings.features)
        self.classifier = FastRCNNPredictor(settings.features, class_count)
        # Used only for matching, sampling and box coding: its `forward` does not return the sampled proposals.
        self.sampler = RoIHeads(
            **dict.fromkeys(("box_roi_pool", "box_head", "box_predictor", "bbox_reg_weights")),
            fg_iou_thresh=_MATCH_IOU,
            bg_iou_thresh=_MATCH_IOU,
            batch_size_per_image=proposal_count,
            positive_fraction=0.25,
            score_thresh=_MIN_SCORE,
            nms_thresh=_NMS_IOU,
            detections_per_img=settings.detections,
        )

    def get_freezable_modules(self) -> list[nn.Module]:
        return [*super().get_freezable_modules(), self.proposer.head.conv, self.mlp]

    def compute_box_features(self, images: ImageBatch, boxes: Tensor, image_indices: Tensor) -> Tensor:
        return self.mlp(super().compute_box_features(images, boxes, image_indices))

    def sample_proposals(
        self, images: ImageBatch, targets: Sequence[Boxes], annotated: Tensor | None = None
    ) -> ProposalSamples:
        """Compute the four losses of Faster R-CNN. Proposals that match pseudo-labels are returned as background."""
        device, resized_targets, target_indices = self.device, [], []
        for target in targets:
            is_usable = target.has_area() & (target.scores >= _MIN_PSEUDO_LABEL_SCORE)
            if annotated is not None:  # a proposal has one label, and an annotation overrides a pseudo-label
                is_annotated = annotated.cpu()[target.labels] > 0
                iou = compute_box_iou(target.boxes_xyxy, target.boxes_xyxy[is_annotated])
                is_usable &= is_annotated | (iou < _MATCH_IOU).all(1)
            rows = is_usable.nonzero()[:, 0]
            boxes = target.clip_to_image()[rows].double() * self.settings.image_size / max(target.size)
            resized_targets.append({"boxes": boxes.float().to(device), "labels": target.labels[rows].to(device)})
            target_indices.append(torch.cat([rows, torch.tensor([-1])]).to(device))
        proposals, proposal_losses = self._generate_proposals(images, resized_targets)
        with torch.autocast(device.type, enabled=False):
            proposals, matched, labels, target_deltas = self.sampler.select_training_samples(proposals, resized_targets)
        features = self._compute_proposal_features(images, proposals)
        logits, deltas = self.classifier(features)
        label_loss, box_loss = fastrcnn_loss(logits.float(), deltas.float(), labels, target_deltas)
        if annotated is not None:
            labels = [label * (annotated[label] > 0) for label in labels]
        losses = {"objectness": proposal_losses["loss_objectness"], "proposal_box": proposal_losses["loss_rpn_box_reg"]}
        losses |= {"detection_label": label_loss, "detection_box": box_loss}
        matches = [
            x[match.where(label > 0, -1)] for x, match, label in zip(target_indices, matched, labels, strict=True)
        ]
        regions = pack_boxes(list(map(Boxes, proposals, images.resized_sizes, labels, map(torch.ones_like, labels))))
        regions = self.attach_thumbnails(images, replace(regions, features=features[regions.input_rows]))
        return ProposalSamples(losses, regions, torch.cat(matches)[regions.input_rows])

    def detect_objects(self, images: ImageBatch) -> list[Detections]:
        """Detect the objects in `images`. A proposal keeps only its best class, so no box has two labels."""
        proposals, _ = self._generate_proposals(images)
        logits, deltas = self.classifier(self._compute_proposal_features(images, proposals))
        probabilities = logits.float().softmax(1)
        labels, scores = select_foreground_labels(probabilities)
        deltas = deltas.unflatten(1, (-1, 4)).take_along_dim(labels[:, None, None], 1)[:, 0]
        decoded, results = self.sampler.box_coder.decode_single(deltas.float(), torch.cat(proposals)), []
        rows_by_image = torch.arange(len(decoded), device=decoded.device).split(list(map(len, proposals)))
        for rows, resized_size, size in zip(rows_by_image, images.resized_sizes, images.sizes, strict=True):
            boxes = clip_boxes_to_image(decoded, resized_size[::-1])
            rows = rows[(scores[rows] > _MIN_SCORE) & (compute_box_sizes(boxes[rows]) >= 1).all(1)]
            rows = rows[batched_nms(boxes[rows], scores[rows], labels[rows], _NMS_IOU)[: self.settings.detections]]
            scale = torch.tensor([size[0] / resized_size[0], size[1] / resized_size[1]] * 2, dtype=torch.float64)
            boxes = clip_boxes_to_image(boxes[rows] * scale.to(boxes.device), size[::-1]).float()
            # The graph network labels the boxes. It never trains on background, so the detector supplies objectness.
            graph_input = Boxes(boxes, size, torch.zeros_like(rows), 1 - probabilities[rows, 0])
            results.append(Detections(Boxes(boxes, size, labels[rows], scores[rows]), graph_input))
        return results

    def _generate_proposals(
        self, images: ImageBatch, targets: list[dict[str, Tensor]] | None = None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return the proposals [n, 4] of each of `images`, and in training the RPN's losses against `targets`."""
        # torchvision derives the anchors' stride from the shape of the image tensor, and their dtype from the map.
        feature_map = images.feature_maps["0"].float()
        side = feature_map.shape[-1] * self.backbone.reductions[0]
        image_list = ImageList(torch.empty(0, side, side), [size[::-1] for size in images.resized_sizes])
        return self.proposer(image_list, {"map": feature_map}, targets)

    def _compute_proposal_features(self, images: ImageBatch, proposals: list[Tensor]) -> Tensor:
        image_indices = torch.cat([boxes.new_full((len(boxes),), index) for index, boxes in enumerate(proposals)])
        return self.compute_box_features(images, torch.cat(proposals), image_indices)


class _ProposalHead(RPNHead):
    """An `RPNHead` that returns fp32 under autocast. Proposals take its dtype, and bf16 rounds x = 603 to 604."""

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (objectness,), (deltas,) = super().forward(maps)
        return [objectness.float()], [deltas.float()]
