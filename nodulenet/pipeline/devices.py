"""Choosing a device, and the precision to use on it."""

import os

import torch

from nodulenet.errors import UsageError


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` and a bare `cuda` take this rank's GPU under torchrun."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"Unknown device '{name}'; use auto, cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise UsageError(f"The device '{name}' is not available: torch sees {count} GPUs. Use the device 'cpu'.")
    return device if device.index is not None else torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % count)


def fastest_half_precision(device: torch.device) -> torch.dtype | None:
    """None on a CPU that would only emulate bfloat16, which is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
