"""The files around a TorchScript export that make it a MONAI bundle, or a Triton model repository."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from nodulenet.core.about import NOTICE, __version__
from nodulenet.core.files import json_text
from nodulenet.core.manifest import EarlierFiles, Manifest
from nodulenet.export.whole_scan import MAIN_NAMES, WARNINGS, WholeScan
from nodulenet.model.model_file import StoredModel

_TEMPLATES = Path(__file__).with_name("bundle")
_SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
_OLDEST_MONAI = "1.4.0"
_TASK = "Finds, outlines and measures lung nodules and masses in chest CT."
_BUNDLE_README = f"""# nodulenet

{_TASK} {NOTICE}

```sh
python -m monai.bundle run --config_file configs/inference.json --dataset_dir SCANS --output_dir OUT
```

Run it in this folder. For each NIfTI file in Hounsfield units, `OUT/NAME/` gets the nodules' labels on the scan's own
grid, and `findings.json`: positions in LPS millimetres, sizes, types, lobes and warnings. Read the warnings first.
"""
_BUNDLE_WEIGHTS = "models/model.pt"  # The specification requires it. No earlier release wrote it.
_TRITON_NAME = "nodulenet"
_ANY = -1
_TRITON_INPUTS = {"voxels": ("FP32", [_ANY] * 3), "affine": ("FP32", [4, 4])}
_TRITON_OUTPUTS = dict.fromkeys(MAIN_NAMES, ("FP32", [_ANY])) | {
    "center_mm": ("FP32", [_ANY, 3]),
    "type": ("INT64", [_ANY]),
    "lobe": ("INT64", [_ANY]),
    "mask": ("INT16", [_ANY] * 3),
    "warnings": ("BOOL", [len(WARNINGS)]),
}


class Package(NamedTuple):
    """A folder around a TorchScript export. Paths are relative to `subfolder`."""

    subfolder: str
    model_file: str
    other_files: Callable[[StoredModel, WholeScan], dict[str, bytes]]
    signature: tuple[str, str]  # a file and a text in it, which identify a package of an earlier release

    def manifest(self, path: Path, names: Sequence[str]) -> Manifest:
        """The manifest of the package at `path`, whose files are `names`."""
        folder = path / self.subfolder

        def earlier_files() -> EarlierFiles:
            file, text = self.signature
            is_ours = (folder / file).is_file() and text.encode() in (folder / file).read_bytes()
            return dict.fromkeys(name for name in names if is_ours and name != _BUNDLE_WEIGHTS)

        return Manifest(folder, earlier_files)


def _volume_format(format: str, dtype: str, meaning: str) -> dict[str, object]:
    return {
        "type": "image",
        "format": format,
        "modality": "CT",
        "num_channels": 1,
        "spatial_shape": ["*", "*", "*"],
        "dtype": dtype,
        "value_range": [],
        "is_patch_data": False,
        "channel_def": {"0": meaning},
    }


def _bundle_files(stored: StoredModel, module: WholeScan) -> dict[str, bytes]:
    metadata = {
        "schema": _SCHEMA,
        "version": __version__,
        "name": "nodulenet",
        "monai_version": _OLDEST_MONAI,
        "pytorch_version": torch.__version__.split("+")[0],
        "numpy_version": np.__version__,
        "required_packages_version": {"nibabel": "5.2.0", "fire": "0.5.0"},
        "task": "Lung nodule detection",
        "description": _TASK,
        "authors": "The nodulenet project",
        "copyright": "Apache-2.0",
        "data_source": stored.card.credit,
        "intended_use": NOTICE,
        "network_data_format": {
            "inputs": {"image": _volume_format("hounsfield", "float32", "a chest CT in any orientation")},
            "outputs": {"pred": _volume_format("segmentation", "int16", "each nodule's label")},
        },
    }
    texts = {
        "configs/metadata.json": json_text(metadata),
        "configs/inference.json": (_TEMPLATES / "inference.json").read_text(encoding="utf-8"),
        "scripts/detection.py": (_TEMPLATES / "detection.py").read_text(encoding="utf-8"),
        "scripts/__init__.py": "",
        "docs/README.md": f"{_BUNDLE_README}\n{stored.card.credit}\n",
        "LICENSE": "The code is under the Apache License 2.0: https://www.apache.org/licenses/LICENSE-2.0\n",
    }
    weights = io.BytesIO()
    # TorchScript's state also has the buffers that are not persistent.
    torch.save(module.state_dict() | dict(module.named_buffers(remove_duplicate=False)), weights)
    return {name: text.encode() for name, text in texts.items()} | {_BUNDLE_WEIGHTS: weights.getvalue()}


def _triton_tensor(role: str, name: str, kind: tuple[str, list[int]]) -> str:
    dtype, dims = kind
    return f'{role} {{ name: "{name}" data_type: TYPE_{dtype} dims: {dims} }}'


def _triton_files(stored: StoredModel, module: WholeScan) -> dict[str, bytes]:
    """Triton's PyTorch back end finds an input by its argument's name, and an output by the index that ends its own."""
    names = {"warnings": module.warning_names, "types": module.type_names, "lobes": module.lobe_names}
    lines = [
        f"# {NOTICE}",
        f'name: "{_TRITON_NAME}"',
        'platform: "pytorch_libtorch"',
        "max_batch_size: 0",
        "instance_group { count: 1 kind: KIND_AUTO }",
        # Otherwise TorchScript profiles and compiles again for each new size of scan, which takes seconds.
        'parameters { key: "DISABLE_OPTIMIZED_EXECUTION" value { string_value: "true" } }',
        *(_triton_tensor("input", *pair) for pair in _TRITON_INPUTS.items()),
        *(_triton_tensor("output", f"{name}__{index}", _TRITON_OUTPUTS[name]) for index, name in enumerate(MAIN_NAMES)),
        *(f'parameters {{ key: "{key}" value {{ string_value: "{",".join(each)}" }} }}' for key, each in names.items()),
    ]
    return {"config.pbtxt": ("\n".join(lines) + "\n").encode()}


PACKAGES = {
    "monai": Package("", "models/model.ts", _bundle_files, ("configs/metadata.json", "The nodulenet project")),
    "triton": Package(_TRITON_NAME, "1/model.pt", _triton_files, ("config.pbtxt", NOTICE)),
}
