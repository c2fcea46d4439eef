"""Standard ONNX operators for what torch's exporter does not translate, or translates to slow ones."""

from typing import Any

import torch
from onnxscript import opset18 as op


def _stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK breaks ties by index, so it is stable."""
    end = None if dim == -1 else dim + 1
    length = op.Shape(values, start=dim, end=end)
    return op.TopK(values, length, axis=dim, largest=descending)


def _index_select(values: Any, dim: int, indices: Any) -> Any:
    """In ONNX Runtime, Gather is made for long rows, and is several times slower on single values."""
    gather = op.GatherElements if len(values.shape) == 1 else op.Gather
    return gather(values, indices, axis=dim)


def _permute(values: Any, axes: list[int]) -> Any:
    """ONNX Runtime is quick to move one axis, so it reverses three in two moves. The reshaping keeps those apart."""
    if list(axes) != [2, 1, 0]:
        return op.Transpose(values, perm=[axis % len(axes) for axis in axes])
    swapped = op.Transpose(values, perm=[1, 0, 2])
    return op.Transpose(op.Reshape(op.Flatten(swapped, axis=1), op.Shape(swapped)), perm=[2, 0, 1])


RULES: dict[Any, Any] = {
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.index_select.default: _index_select,
    torch.ops.aten.permute.default: _permute,
}
