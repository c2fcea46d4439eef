"""3D ROIAlign."""

from typing import TYPE_CHECKING, Optional, TypeAlias, TypeVar

import torch
from torch import Tensor

from nodulenet.ops import library
from nodulenet.ops.amp import float_function, to_float32
from nodulenet.ops.roi_align_fallback import roi_align_fallback
from nodulenet.ops.torch_private import is_transformed

# TorchScript takes "an int or three" only under this name.
if TYPE_CHECKING:
    T = TypeVar("T")
    BroadcastingList3: TypeAlias = tuple[T, T, T] | list[T] | T
    Scale: TypeAlias = BroadcastingList3[float]
else:
    from torch.jit.annotations import BroadcastingList3

    Scale = float | int | list[float]


def _triple(size: BroadcastingList3[int]) -> list[int]:
    sizes = [size, size, size] if isinstance(size, int) else list(size)
    if len(sizes) != 3 or min(sizes) < 1:
        raise ValueError(f"output_size must be a positive int or three of them, not {size}")
    return sizes


def _as_floats(scale: Scale) -> list[float]:
    """By types: a saved TorchScript does not load again if one variable is narrowed in several branches."""
    if isinstance(scale, int):
        return [float(scale)] * 3
    if isinstance(scale, float):
        return [scale] * 3
    return [float(each) for each in scale]


def _scales(scale: Scale) -> list[float]:
    scales = _as_floats(scale)
    largest = 1e30  # safely finite in float32
    if len(scales) != 3 or not all([each > 0 and each < largest for each in scales]):  # noqa: C419
        raise ValueError(f"spatial_scale must be positive and finite, or three such, not {scale}")
    return scales


def _with_one_scale(rois: Tensor, scales: list[float]) -> tuple[Tensor, float]:
    """The kernels take one scale, so one for each axis goes into the RoIs."""
    if scales[0] == scales[1] and scales[0] == scales[2]:
        return rois, scales[0]
    index, z1, y1, x1, z2, y2, x2 = to_float32(rois).unbind(1)
    z, y, x = scales
    return torch.stack([index, z1 * z, y1 * y, x1 * x, z2 * z, y2 * y, x2 * x], 1), 1.0


def _check(input: Tensor, rois: Tensor, sampling_ratio: int) -> None:
    if torch.jit.is_tracing():
        return
    largest_ratio = 64
    if input.dim() != 5 or input.size(2) == 0 or input.size(3) == 0 or input.size(4) == 0:
        raise ValueError(f"input must have shape [N, C, D, H, W] and hold voxels, not {list(input.shape)}")
    if rois.dim() != 2 or rois.size(1) != 7:
        raise ValueError(f"rois must have shape [K, 7] (batch index, z1, y1, x1, z2, y2, x2), not {list(rois.shape)}")
    if not input.is_floating_point() or not rois.is_floating_point():
        raise TypeError(f"input and rois must be floating point, not {input.dtype} and {rois.dtype}")
    if input.device != rois.device:
        raise ValueError(f"input and rois must be on the same device, not {input.device} and {rois.device}")
    if sampling_ratio > largest_ratio:
        raise ValueError(f"sampling_ratio must be at most {largest_ratio}, not {sampling_ratio}")


def _as_rois(rois: Tensor | list[Tensor]) -> Tensor:
    if isinstance(rois, Tensor):
        return rois
    rows: list[Tensor] = []
    for index, boxes in enumerate(rois):
        if boxes.dim() != 2 or boxes.size(1) != 6:
            raise ValueError(f"each image's boxes must have shape [K, 6], not {list(boxes.shape)}")
        boxes = to_float32(boxes)  # Half precision could not hold a large index.
        rows.append(torch.cat([torch.full_like(boxes[:, :1], index), boxes], 1))
    if len(rows) == 0:
        raise ValueError("rois is an empty list; give one tensor of boxes for each image")
    return torch.cat(rows)


def roi_align(
    input: Tensor,
    rois: Tensor | list[Tensor] | None = None,
    output_size: Optional[BroadcastingList3[int]] = None,  # noqa: UP045
    spatial_scale: Scale = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    boxes: Tensor | list[Tensor] | None = None,
) -> Tensor:
    """Pools each RoI of `input[N, C, D, H, W]` to `[K, C, d, h, w]`, in the input's dtype.

    Args:
        rois: `[K, 7]`, as batch index, z1, y1, x1, z2, y2, x2; or a list with boxes `[K, 6]` for each image.
            They get no gradient. A RoI whose batch index is not in the batch, or with a scaled coordinate that is
            not finite or is past 2**20, gives NaN.
        spatial_scale: cells of `input` to one unit of the RoIs: 0.25 for a map at stride 4. Or three: z, y, x.
        sampling_ratio: trilinear samples along each side of a bin; at most 0 takes the bin's length, rounded up.
        aligned: voxel `i` spans `[i, i + 1)`. False gives the older op, which is half a voxel off, and is
            torchvision's default.
        boxes: torchvision's name for `rois`.

    Returns:
        `[K, C, d, h, w]`, in the input's dtype.

    Examples:
        >>> ramp = torch.arange(4.0).expand(1, 1, 1, 1, 4)
        >>> roi_align(ramp, torch.tensor([[0.0, 0, 0, 1, 1, 1, 3]]), (1, 1, 2), 1.0, 2).flatten()
        tensor([1., 2.])
    """
    given = boxes if rois is None else rois
    if given is None or output_size is None or (rois is not None and boxes is not None):
        raise TypeError("roi_align needs `output_size`, and either `rois` or `boxes`")
    size = _triple(output_size)
    rows = _as_rois(given)
    _check(input, rows, sampling_ratio)
    rows, scale = _with_one_scale(rows, _scales(spatial_scale))
    if library.CPU and (input.is_cpu or (library.CUDA and input.is_cuda)) and not is_transformed():
        return torch.ops.nodulenet.roi_align_3d_forward(
            input, rows.detach(), scale, size[0], size[1], size[2], sampling_ratio, aligned
        )
    return roi_align_fallback(input, rows, size, scale, sampling_ratio, aligned)


class ROIAlign3D(library.OpModule):
    """`roi_align` as a module. It is a `float_function`: half-precision features are pooled to float32."""

    def __init__(
        self,
        output_size: BroadcastingList3[int],
        spatial_scale: Scale = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = True,
    ) -> None:
        super().__init__()
        self.output_size = _triple(output_size)
        self.spatial_scale = float(spatial_scale) if isinstance(spatial_scale, int | float) else _scales(spatial_scale)
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    @float_function
    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        """Pools `rois[K, 7]`, or each image's boxes, from `input[N, C, D, H, W]` to `[K, C, d, h, w]`."""
        input = to_float32(input)
        rows = _as_rois(rois)
        size = self.output_size
        ratio = self.sampling_ratio
        if self.fallback:
            _check(input, rows, ratio)
            rows, scale = _with_one_scale(rows, _scales(self.spatial_scale))
            return roi_align_fallback(input, rows, size, scale, ratio, self.aligned)
        return roi_align(input, rows, size, self.spatial_scale, ratio, self.aligned)

    def extra_repr(self) -> str:
        """The settings, as `print(module)` shows them."""
        return (
            f"output_size={tuple(self.output_size)}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )
