"""Tensors to tensors: from HU and spacing to boxes, scores and masks. `Detector`, training and export all run this.

Positions here are z, y, x millimetres from the volume's corner, until the last step turns them into voxels.
Each loop has a driver for eager mode and TorchScript, and one for `torch.export`; the loop's body is shared.
"""
