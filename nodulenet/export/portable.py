"""Plain PyTorch in place of the compiled operators, in the forms that are fastest and smallest for the detector."""

import torch
from torch import Tensor, nn

from nodulenet.ops import ROIAlign3D, use_fallback_ops
from nodulenet.ops.convolution import WinogradConv3d


class WindowPool(nn.Module):
    """`ROIAlign3D` with one sample a bin, where RoI k lies in cube k, as in the second stage."""

    def __init__(self, pool: ROIAlign3D) -> None:
        super().__init__()
        self.bins = pool.output_size[0]
        assert isinstance(pool.spatial_scale, float)
        self.scale = pool.spatial_scale

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        """From `input[K, C, S, S, S]` and `rois[K, 7]` to `[K, C, bins, bins, bins]`."""
        side = input.size(2)
        bins = self.bins
        channels = input.size(1)
        start, end = (rois[:, 1:, None, None] * self.scale - 0.5).chunk(2, 1)
        shares = (torch.arange(bins, device=input.device)[:, None] + 0.5) / bins
        places = start + (end - start) * shares
        distances = (places.clamp(0, side - 1) - torch.arange(side, device=input.device)).abs()
        z, y, x = ((1 - distances).clamp(min=0) * ((places >= -1) & (places <= side))).unbind(1)
        planes = z @ input.permute(0, 2, 3, 4, 1).flatten(2)
        rows = y[:, None] @ planes.view(-1, bins, side, side * channels)
        if channels == 1:
            return (rows.view(-1, bins * bins, side) @ x.transpose(1, 2)).view(-1, bins, bins, bins, 1).movedim(4, 1)
        cells = x[:, None] @ rows.view(-1, bins * bins, side, channels)
        return cells.view(-1, bins, bins, bins, channels).movedim(4, 1)


class PairedConv3d(nn.Module):
    """A `WinogradConv3d` in plain PyTorch, which takes a slow path on a CPU for one small volume, but not for two."""

    def __init__(self, conv: WinogradConv3d) -> None:
        super().__init__()
        self.conv = conv
        self.most_slow_rows = 20480  # PyTorch's limit, on channels times planes times rows

    def forward(self, input: Tensor) -> Tensor:
        """`[N, C_in, D, H, W]` to `[N, C_out, D, H, W]`."""
        rows = input.size(1) * input.size(2) * input.size(3)
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not isinstance(rows, int):  # A graph cannot ask about a size that varies.
                return self.conv(input)
        if input.is_cpu and input.size(0) == 1 and rows <= self.most_slow_rows:
            return self.conv(torch.cat([input, input]))[:1]
        return self.conv(input)


def make_portable(detector: nn.Module, runs_in_torch: bool = True) -> None:
    """Changes a module around a `Pipeline` in place, so that it needs no library of ours."""
    for module in list(detector.modules()):
        for name, child in module.named_children():
            if isinstance(child, ROIAlign3D):
                setattr(module, name, WindowPool(child))
            elif isinstance(child, WinogradConv3d) and runs_in_torch:
                setattr(module, name, PairedConv3d(child))
    use_fallback_ops(detector)
