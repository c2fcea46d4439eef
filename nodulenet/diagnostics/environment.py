"""What is installed, and which compiled back ends loaded."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from nodulenet.core.about import __version__
from nodulenet.model.model_file import BUNDLED, load_model
from nodulenet.ops import library

_PACKAGES = ("numpy", "scipy", "SimpleITK", "pydicom", "nibabel", "highdicom", "onnx", "onnxruntime", "tensorboard")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def environment() -> dict[str, Any]:
    """Versions, devices and the state of the compiled operators, ready for JSON."""
    loaded = {backend: problem is None for backend, problem in library.PROBLEMS.items()}
    return {
        "nodulenet": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "ops": loaded,
        "ops_missing_because": {backend: problem for backend, problem in library.PROBLEMS.items() if problem},
        "libraries": {backend: str(path) for backend, path in library.PATHS.items() if loaded[backend]},
        "bundled_model": str(BUNDLED),
        "packages": {package: _version(package) for package in _PACKAGES},
    }


def model_card(path: Path) -> dict[str, Any]:
    """A model file's card and SHA-256, ready for JSON, with the cases seen only counted.

    `bundled`, unless a file has that name, is the bundled model.
    """
    is_bundled = str(path) == "bundled" and not path.exists()
    model = load_model(None if is_bundled else path)
    return {"sha256": model.sha256, **model.card.model_dump(mode="json"), "cases_seen": len(model.card.cases_seen)}
