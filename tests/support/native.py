"""Building against torch, and running the ops from another library."""

import shutil
from pathlib import Path

import torch

import nodulenet

TORCH = Path(torch.__file__).parent
STABLE_ABI = ["-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000", "-DUSE_CUDA", f"-I{TORCH / 'include'}"]


def copy_of_ops(folder):
    """Makes `folder/nodulenet` with the ops and no library; returns where the library would be."""
    source, package = Path(nodulenet.__file__).parent, folder / "nodulenet"
    shutil.copytree(source / "ops", package / "ops", ignore=shutil.ignore_patterns("*.so", "*.json"))
    shutil.copy(source / "__init__.py", package)
    return package / "ops"
