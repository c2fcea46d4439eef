"""3D detection operators for PyTorch: compiled for the CPU and CUDA, each with a pure-PyTorch fallback.

Shapes: N batch, C channels, D, H, W a volume, K boxes, d, h, w a pooled size.
A box is `(z1, y1, x1, z2, y2, x2)` in continuous voxels; a RoI has the batch index first.
"""

from nodulenet.ops.amp import float_function, to_float32
from nodulenet.ops.gradient_tap import debug_fn
from nodulenet.ops.layer_norm import FusedLayerNorm, layernorm
from nodulenet.ops.library import use_fallback_ops
from nodulenet.ops.nms import NMS, batched_nms, nms
from nodulenet.ops.overlap import box_iou, generalized_box_iou, generalized_box_iou_loss
from nodulenet.ops.roi_align import ROIAlign3D, roi_align

__all__ = [
    "NMS",
    "FusedLayerNorm",
    "ROIAlign3D",
    "batched_nms",
    "box_iou",
    "debug_fn",
    "float_function",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "layernorm",
    "nms",
    "roi_align",
    "to_float32",
    "use_fallback_ops",
]
