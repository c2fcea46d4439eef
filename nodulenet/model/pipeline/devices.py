"""Choosing a device, and the precision to use on it."""

import os
import threading
from typing import Any

import torch

from nodulenet.core.errors import UsageError
from nodulenet.ops import library
from nodulenet.ops.torch_private import cpu_has_bfloat16, cpu_has_vnni

_CONVOLUTIONS: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
_PRECISIONS = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
    "int8": torch.int8,
}


class _TrueFloat32:
    """cuDNN runs float32 convolutions as TF32 by default, at a thousand times the error.

    The switch is the whole process's, so it is restored only when the last thread has left.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before = ""

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = _CONVOLUTIONS.fp32_precision
                _CONVOLUTIONS.fp32_precision = "ieee"
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                _CONVOLUTIONS.fp32_precision = self._before


true_float32 = _TrueFloat32()


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` and a bare `cuda` take this rank's GPU under torchrun."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f"Unknown device '{name}'; use auto, cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise UsageError(f"The device '{name}' is not available: torch sees {count} GPUs. Use the device 'cpu'.")
    if device.index is not None:
        return device
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    return torch.device("cuda", local_rank % count)


def fastest_half_precision(device: torch.device) -> torch.dtype | None:
    """None on a CPU that would only emulate bfloat16, which is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch asks the current GPU, which may be of another kind.
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if cpu_has_bfloat16() else None


def fastest_float(device: torch.device) -> torch.dtype:
    """The fastest that is safe there. float16 is never that: it can overflow."""
    return torch.bfloat16 if fastest_half_precision(device) == torch.bfloat16 else torch.float32


def choose_precision(name: str, device: torch.device, suits_int8: bool = False) -> torch.dtype:
    """That in which candidates are chosen. `auto` is the fastest that the processor and the backbone allow."""
    if name == "auto" and device.type == "cuda":  # There, proposing a few again would cost more than it saves.
        return torch.float32
    if name == "auto":
        return torch.int8 if suits_int8 and library.CPU and cpu_has_vnni() else fastest_float(device)
    if name not in _PRECISIONS:
        raise UsageError(f"Unknown precision '{name}'; use auto, float32, bfloat16, float16 or int8.")
    if name == "int8" and not (device.type == "cpu" and library.CPU):
        raise UsageError("int8 is for a CPU, and needs the compiled operators. Use the precision auto.")
    return _PRECISIONS[name]
