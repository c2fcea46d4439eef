"""Choosing a device, and the precision to use on it."""

import os

import torch

from nodulenet.core.errors import UsageError
from nodulenet.ops import library
from nodulenet.ops.torch_private import cpu_has_bfloat16

_PRECISIONS = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
    "int8": torch.int8,
}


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


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """That of the proposal stage. `auto` is the fastest float that is safe."""
    if name == "auto":
        return fastest_float(device)
    if name not in _PRECISIONS:
        raise UsageError(f"Unknown precision '{name}'; use auto, float32, bfloat16, float16 or int8.")
    if name == "int8" and not (device.type == "cpu" and library.CPU):
        raise UsageError("int8 is for a CPU, and needs the compiled operators. Use the precision auto.")
    return _PRECISIONS[name]
