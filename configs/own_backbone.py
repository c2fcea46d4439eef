"""A backbone of your own, as small as one can be.

PYTHONPATH=configs nodulenet train --config configs/smoke.yaml model.backbone=own_backbone:TwoSteps
"""

from torch import Tensor, nn

from nodulenet.model.backbone import Backbone, BackboneMaps


class TwoSteps(Backbone):
    """Two strided convolutions, and one more at the end."""

    early_width = 8
    screening_width = 16
    alignment = 4
    halo = 16
    early_reach = 1

    def __init__(self) -> None:
        super().__init__()
        self.to_stride_2 = nn.Sequential(nn.Conv3d(1, 8, 4, 2, 1), nn.ReLU())
        self.to_stride_4 = nn.Sequential(nn.Conv3d(8, 16, 4, 2, 1), nn.ReLU(), nn.Conv3d(16, 16, 3, 1, 1), nn.ReLU())

    def early(self, image: Tensor) -> Tensor:
        """`[N, 1, D, H, W]` to `[N, 8, D / 2, H / 2, W / 2]`."""
        return self.to_stride_2(image)

    def forward(self, image: Tensor) -> BackboneMaps:
        """The early map, and `[N, 16, D / 4, H / 4, W / 4]`."""
        early = self.early(image)
        return BackboneMaps(early, self.to_stride_4(early))
