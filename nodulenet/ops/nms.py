"""Overlap of 3D boxes, and greedy non-maximum suppression."""

import torch
from torch import Tensor

from nodulenet.ops import library
from nodulenet.ops.amp import float_function, to_float32


def _check_boxes(boxes: Tensor) -> None:
    if not torch.jit.is_tracing() and (boxes.dim() != 2 or boxes.size(1) != 6):
        raise ValueError(f"boxes must have shape [K, 6] (z1, y1, x1, z2, y2, x2), not {list(boxes.shape)}")


def _volume(low: Tensor, high: Tensor) -> Tensor:
    side = (high - low).clamp(min=0)
    return side[..., 0] * side[..., 1] * side[..., 2]


def _shared_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    a = first[:, None]
    b = second[None]
    shared = _volume(torch.maximum(a[..., :3], b[..., :3]), torch.minimum(a[..., 3:], b[..., 3:]))
    return shared, _volume(a[..., :3], a[..., 3:]) + _volume(b[..., :3], b[..., 3:]) - shared


@float_function
def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Intersection over union of each pair: `[K1, K2]`. It is 0 for an empty or inverted box.

    >>> box_iou(torch.tensor([[0.0, 0, 0, 2, 2, 2]]), torch.tensor([[0.0, 0, 0, 2, 2, 1]]))
    tensor([[0.5000]])
    """
    _check_boxes(boxes1)
    _check_boxes(boxes2)
    shared, union = _shared_and_union(to_float32(boxes1), to_float32(boxes2))
    return shared / torch.where(union > 0, union, torch.ones_like(union))


def _keep_next(boxes: Tensor, threshold: float, undecided: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the best undecided box, and rules out those that it overlaps."""
    best = undecided & (undecided.cumsum(0) == 1)
    box = torch.where(best[:, None], boxes, torch.zeros_like(boxes)).sum(0, keepdim=True)
    shared, union = _shared_and_union(box, boxes)
    overlaps_best = (shared > threshold * union)[0]
    return undecided & ~best & ~overlaps_best, kept | best


@torch.jit.unused
def _keep_in_graph(boxes: Tensor, threshold: float, undecided: Tensor) -> Tensor:
    limit = boxes.new_full((), threshold)  # A loop's body cannot capture a symbolic float.
    _, kept = torch.while_loop(
        lambda undecided, _: undecided.sum() > 0,
        lambda undecided, kept: _keep_next(boxes, limit, undecided, kept),  # type: ignore[arg-type]
        (undecided, ~undecided),
    )
    return kept


@torch.jit.script_if_tracing
def _keep_fallback(boxes: Tensor, threshold: float) -> Tensor:
    undecided = torch.ones(boxes.size(0), dtype=torch.bool, device=boxes.device)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():
            return _keep_in_graph(boxes, threshold, undecided)
    kept = ~undecided
    while bool(undecided.any()):
        undecided, kept = _keep_next(boxes, threshold, undecided, kept)
    return kept


def _best_first(boxes: Tensor, scores: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """The order `[K]` of falling score, and the boxes `[K, 6]` in it."""
    _check_boxes(boxes)
    if not torch.jit.is_tracing():
        if scores.dim() != 1 or scores.size(0) != boxes.size(0):
            raise ValueError(f"scores must have shape [{boxes.size(0)}], one for each box, not {list(scores.shape)}")
        if not boxes.is_floating_point():
            raise TypeError(f"boxes must be floating point, not {boxes.dtype}")
        if boxes.device != scores.device:
            raise ValueError(f"boxes and scores must be on the same device, not {boxes.device} and {scores.device}")
    if not (iou_threshold >= 0 and iou_threshold <= 1):
        raise ValueError(f"iou_threshold must be from 0 to 1, not {iou_threshold}")
    _, order = torch.sort(scores.detach(), stable=True, dim=0, descending=True)
    return order, to_float32(boxes.detach()).index_select(0, order)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Indices of the boxes that no better kept box overlaps by more than `iou_threshold`, best first.

    Equal scores keep their order. An empty, inverted or NaN box overlaps nothing, and so is kept.

    >>> nms(torch.tensor([[0.0, 0, 0, 2, 2, 2], [0, 0, 0, 2, 2, 3]]), torch.tensor([0.1, 0.9]), 0.5)
    tensor([1])
    """
    order, ranked = _best_first(boxes, scores, float(iou_threshold))
    if library.CPU and (boxes.is_cpu or (library.CUDA and boxes.is_cuda)):
        return order[torch.ops.nodulenet.nms_3d(ranked, float(iou_threshold))]
    return order[_keep_fallback(ranked, float(iou_threshold))]


class NMS(library.OpModule):
    """`nms` as a module."""

    def __init__(self, iou_threshold: float) -> None:
        super().__init__()
        self.iou_threshold = float(iou_threshold)

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """Indices of the kept ones among `boxes[K, 6]` with `scores[K]`, best first."""
        if self.fallback:
            order, ranked = _best_first(boxes, scores, self.iou_threshold)
            return order[_keep_fallback(ranked, self.iou_threshold)]
        return nms(boxes, scores, self.iou_threshold)

    def extra_repr(self) -> str:
        """The settings, as `print(module)` shows them."""
        return f"iou_threshold={self.iou_threshold}"
