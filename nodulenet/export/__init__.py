"""The whole detector as one file: TorchScript, `torch.export` or ONNX."""

import json
from pathlib import Path

from nodulenet.base.errors import NoduleNetError, UsageError
from nodulenet.base.files import StrPath, replacing
from nodulenet.core.nodule import NODULE_TYPES
from nodulenet.export.check import Agreement, check_export
from nodulenet.export.formats import WRITERS, NamedOutputs, output_names
from nodulenet.inference.model_file import load_model
from nodulenet.ops import library, use_fallback_ops

__all__ = ["export_model"]

EXPORT_VERSION = 1
_FORMAT_OF_SUFFIX = {".pt2": "pt2", ".onnx": "onnx"}


def export_model(
    path: StrPath,
    model: StrPath | None = None,
    format: str | None = None,
    native_ops: bool = False,
    all_outputs: bool = False,
) -> Agreement:
    """Exports a model file, by default the bundled one. The file appears only if it agrees with `Detector`.

    Args:
        format: "torchscript", "pt2" or "onnx"; by default what the suffix says, or else TorchScript.
        native_ops: keep the compiled operators, whose library must then be loaded first.
        all_outputs: return a dictionary with every output of the model, and not a tuple of four.
    """
    path = Path(path)
    format = format or _FORMAT_OF_SUFFIX.get(path.suffix.lower(), "torchscript")
    if format not in WRITERS:
        raise UsageError(f"There is no export format '{format}'. Choose from {', '.join(WRITERS)}.")
    if path.is_dir() or path.suffix == ".safetensors":
        raise UsageError(f"{path}: that is a folder or a model file's name. Give a name such as model.pt.")
    if native_ops and format != "torchscript":
        raise UsageError(
            "Native ops are for TorchScript; the other formats use standard operators only.", "--native-ops"
        )
    if native_ops and not library.CPU:
        raise UsageError(f"Native ops must be compiled, and {library.PROBLEMS['cpu']}.", "--native-ops")
    stored = load_model(model)
    module = NamedOutputs(stored.pipeline()) if all_outputs else stored.pipeline()
    metadata = stored.card.model_dump(mode="json") | {
        "export_version": EXPORT_VERSION,
        "model_sha256": stored.sha256,
        "types": NODULE_TYPES,
        "native_ops": native_ops,
        "output_names": output_names(module),
    }
    if not native_ops:
        use_fallback_ops(module)
    content = WRITERS[format](module, json.dumps(metadata))
    try:
        with replacing(path) as partial:
            partial.write_bytes(content)
            return check_export(partial, format, stored, library.PATHS["cpu"] if native_ops else None)
    except OSError as error:
        raise NoduleNetError(
            f"{path}: it cannot be written ({error.strerror}). Free space, or give another."
        ) from error
