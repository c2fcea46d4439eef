"""Loads the compiled libraries, and decides between them and the fallbacks.

TorchScript reads another module's attributes as constants and drops the branches that they rule out.
So `if library.CPU and ...` scripts even where `torch.ops.nodulenet` does not exist.
"""

import contextlib
import ctypes
import json
import os
import warnings
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from nodulenet.ops import rules

_FOLDER = Path(__file__).parent
_DRIVER_STEPS_PER_MAJOR = 1000  # The driver gives CUDA 12.4 as 12040.
PATHS = {backend: _FOLDER / f"libnodulenet_{backend}.so" for backend in ("cpu", "cuda")}
MODE = os.environ.get("NODULENET_OPS") or "auto"
if MODE not in ("auto", "compiled", "fallback"):
    raise ImportError(f"NODULENET_OPS is {MODE!r}; set it to 'compiled' or 'fallback', or leave it unset")


def _driver_version() -> int:
    """The newest CUDA that the driver runs, or 0 if there is none. Asking does not start CUDA."""
    version = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // _DRIVER_STEPS_PER_MAJOR


def _load(backend: str) -> str | None:
    """Returns why the back end is missing, or None once it is loaded."""
    if MODE == "fallback":
        return "NODULENET_OPS=fallback is set"
    if backend == "cuda" and torch.version.cuda is None:
        return "this torch has no CUDA support"
    path = _FOLDER / "build_report.json"
    report = json.loads(path.read_text()) if path.exists() else {}
    if not PATHS[backend].exists():
        return f"the library was not built: {report.get(backend) or 'the package is not installed'}"
    if backend == "cuda":
        driver = _driver_version()
        toolkit = report.get("cuda_toolkit") or 0
        if 0 < driver < toolkit:
            return f"it was built with CUDA {toolkit}, and the driver supports only CUDA {driver}"
    try:
        torch.ops.load_library(str(PATHS[backend]))
    except OSError as error:
        return f"the library does not load: {error.__cause__ or error}"
    return None


PROBLEMS = {"cpu": _load("cpu")}
PROBLEMS["cuda"] = PROBLEMS["cpu"] or _load("cuda")
CPU = PROBLEMS["cpu"] is None
CUDA = PROBLEMS["cuda"] is None

if CPU:
    rules.register()
if MODE != "fallback" and (not CPU or (not CUDA and torch.cuda.is_available())):
    _message = f"nodulenet's compiled {'CUDA' if CPU else 'CPU'} ops are missing ({PROBLEMS['cuda']})"
    if MODE == "compiled":
        raise ImportError(f"{_message}, and NODULENET_OPS=compiled forbids the fallbacks")
    warnings.warn(f"{_message}; slower PyTorch fallbacks run instead. See `nodulenet info`.", stacklevel=2)


class OpModule(nn.Module):
    """A module around an operator. With `fallback` set, it runs and scripts as plain PyTorch."""

    __constants__ = ["fallback"]  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self.fallback = False


ModuleT = TypeVar("ModuleT", bound=nn.Module)


def use_fallback_ops(module: ModuleT) -> ModuleT:
    """Switches the operator modules within a module to plain PyTorch, so that an export is portable.

    Args:
        module: Any module. It is changed in place.

    Returns:
        The same module.
    """
    for child in module.modules():
        if isinstance(child, OpModule):
            child.fallback = True
    return module
