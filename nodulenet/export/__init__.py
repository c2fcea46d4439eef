"""The whole detector as one file, or as a folder that MONAI or Triton takes."""

import json
from collections.abc import Callable
from pathlib import Path

from nodulenet.core.errors import NoduleNetError, UsageError
from nodulenet.core.files import StrPath, replacing
from nodulenet.core.manifest import check_not_inputs
from nodulenet.export.agreement import Agreement
from nodulenet.export.check import check_export
from nodulenet.export.formats import WRITERS
from nodulenet.export.packages import PACKAGES
from nodulenet.export.portable import make_portable
from nodulenet.export.whole_scan import Candidates, FindingsInOrder, NamedCandidates, NamedFindings, WholeScan
from nodulenet.model.model_file import StoredModel, load_model
from nodulenet.ops import library

__all__ = ["export_model"]

EXPORT_VERSION = 1
FORMATS = (*WRITERS, *PACKAGES)
_FORMAT_OF_SUFFIX = {".pt2": "pt2", ".onnx": "onnx"}


def _check_arguments(path: Path, format: str, native_ops: bool) -> None:
    if format not in FORMATS:
        raise UsageError(f"There is no export format '{format}'. Choose from {', '.join(FORMATS)}.")
    if format in PACKAGES and path.is_file():
        raise UsageError(f"{path}: that is a file, and this format is a folder. Give another name.")
    if format not in PACKAGES and (path.is_dir() or path.suffix == ".safetensors"):
        raise UsageError(f"{path}: that is a folder or a model file's name. Give a name such as model.pt.")
    if native_ops and format != "torchscript":
        raise UsageError(
            "Native ops are for TorchScript; the other formats use standard operators only.", "--native-ops"
        )
    if native_ops and not library.CPU:
        raise UsageError(f"Native ops must be compiled, and {library.PROBLEMS['cpu']}.", "--native-ops")


def _kind_of(format: str, all_outputs: bool, findings: bool) -> type[WholeScan]:
    if format == "triton":
        return FindingsInOrder
    if findings or format == "monai":
        return NamedFindings
    return NamedCandidates if all_outputs else Candidates


def _metadata(stored: StoredModel, module: WholeScan, native_ops: bool) -> str:
    own = {
        "export_version": EXPORT_VERSION,
        "model_sha256": stored.sha256,
        "types": module.type_names,
        "lobes": module.lobe_names,
        "warnings": module.warning_names,
        "native_ops": native_ops,
        "input_names": module.input_names,
        "output_names": module.output_names(),
    }
    return json.dumps(stored.card.model_dump(mode="json", exclude={"cases_seen"}) | own)


def export_model(
    path: StrPath,
    model: StrPath | None = None,
    format: str | None = None,
    native_ops: bool = False,
    all_outputs: bool = False,
    findings: bool = False,
    progress: Callable[[str], object] = lambda stage: None,
) -> Agreement:
    """Exports the whole detector. The export is written only if it agrees with `Detector`.

    Args:
        path: The file to write, or for `monai` and `triton` the folder.
        model: A model file. The default is the bundled model.
        format: `torchscript`, `pt2`, `onnx`, `monai` or `triton`. The default follows the suffix, or is TorchScript.
        native_ops: Keep the compiled operators, whose library must then be loaded first.
        all_outputs: `forward` returns a dictionary with every output of the model, and not a tuple of four.
        findings: `forward` is the whole call, which TorchScript also has as the method `findings`.
        progress: Is called with each stage's name as it starts.

    Returns:
        The largest differences from `Detector` on generated scans.
    """
    path = Path(path)
    format = format or _FORMAT_OF_SUFFIX.get(path.suffix.lower(), "torchscript")
    _check_arguments(path, format, native_ops)
    stored = load_model(model, "fused" if native_ops else "torch")
    module = _kind_of(format, all_outputs, findings)(stored)
    if not native_ops:
        make_portable(module, runs_in_torch=format != "onnx")
    package = PACKAGES.get(format)
    file_format = "torchscript" if package else format
    if package:
        other_files = package.other_files(stored, module)
        names = [package.model_file, *other_files]
        manifest = package.manifest(path, names)
        manifest.check_free(names, [model])
    else:
        check_not_inputs([path], [model])
    progress("exporting")
    content = WRITERS[file_format](module, _metadata(stored, module, native_ops))
    try:
        with manifest.writing(package.model_file) if package else replacing(path) as partial:
            partial.write_bytes(content)
            progress("checking the export against the detector")
            library_path = library.PATHS["cpu"] if native_ops else None
            agreement = check_export(partial, file_format, load_model(model), library_path, takes=module.input_names)
        if package:
            for name, content in other_files.items():
                with manifest.writing(name) as partial:
                    partial.write_bytes(content)
    except OSError as error:
        raise NoduleNetError(
            f"{path}: it cannot be written ({error.strerror}). Free space, or choose another folder."
        ) from error
    return agreement
