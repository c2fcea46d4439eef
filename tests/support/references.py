"""The operators again, written for clarity in float64 and sharing no code with the package."""

import math

import torch
import torch.nn.functional as F


def roi_align_by_grid_sample(features, rois, size, scale, ratio, aligned=True):
    features = features.double().cpu()
    pooled = [features.new_zeros(0, features.shape[1], *size) + 0 * features.sum()]
    for batch, *box in rois.double().tolist():
        axes, valid, counts = [], [], []
        for axis, cells in enumerate(features.shape[2:]):
            start = box[axis] * scale - (0.5 if aligned else 0)
            length = (box[3 + axis] - box[axis]) * scale
            length = length if aligned else max(length, 1)
            samples = ratio if ratio > 0 else math.ceil(length / size[axis])
            counts.append(max(samples, 1))
            total = size[axis] * counts[-1]
            position = start + (torch.arange(total, dtype=torch.float64) + 0.5) * length / total
            axes.append((2 * position + 1) / cells - 1)
            valid.append((position >= -1) & (position <= cells) & (samples > 0))
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1)
        values = F.grid_sample(features[int(batch)][None], grid[None], padding_mode="border", align_corners=False)
        pooled.append(F.avg_pool3d(values * (valid[0][:, None, None] & valid[1][:, None] & valid[2]), counts))
    return torch.cat(pooled)


def iou(a, b):
    shared = math.prod(max(0, min(a[3 + i], b[3 + i]) - max(a[i], b[i])) for i in range(3))
    union = sum(math.prod(max(0, box[3 + i] - box[i]) for i in range(3)) for box in (a, b)) - shared
    return shared / union if union else 0.0


def greedy_nms(boxes, scores, threshold):
    boxes, scores, kept = boxes.tolist(), scores.tolist(), []
    for index in sorted(range(len(boxes)), key=lambda index: -scores[index]):
        if all(iou(boxes[index], boxes[other]) <= threshold for other in kept):
            kept.append(index)
    return kept


def random_boxes(count, extent, largest=8.0):
    centres, sizes = torch.rand(count, 3) * torch.tensor(extent), 0.3 + torch.rand(count, 3) * largest
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 1)


def random_rois(count, batch, extent, largest=8.0):
    return torch.cat([torch.randint(batch, (count, 1)).float(), random_boxes(count, extent, largest)], 1)
