"""Standard ONNX operators for what torch's exporter does not translate."""

from typing import Any

import torch
from onnxscript import opset18 as op


def _stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK breaks ties by index, so it is stable."""
    end = None if dim == -1 else dim + 1
    length = op.Shape(values, start=dim, end=end)
    return op.TopK(values, length, axis=dim, largest=descending)


RULES: dict[Any, Any] = {torch.ops.aten.sort.stable: _stable_sort}
