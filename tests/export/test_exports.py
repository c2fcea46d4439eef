import errno
import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
from support.native import TORCH
from support.paths import RELEASE_1, ROOT

from nodulenet import Detector, Scan
from nodulenet.core.errors import NoduleNetError
from nodulenet.export import export_model, formats
from nodulenet.export.check import check_export
from nodulenet.export.whole_scan import Candidates, NamedCandidates
from nodulenet.inference.measuring import volume_tensors
from nodulenet.model.model_file import load_model
from nodulenet.ops import library, use_fallback_ops

FILES = {"torchscript": "model.pt", "native": "native.pt", "pt2": "model.pt2", "onnx": "model.onnx"}
AROUND_THE_NODULE = slice(70, 110)  # of the real scan

MARKS = {"torchscript": pytest.mark.slow}


def stored_metadata(kind, path):
    files = {formats.METADATA_KEY: ""}
    if kind == "onnx":
        import onnx

        model = onnx.load(path)
        assert {entry.domain for entry in model.opset_import} == {""} and not model.functions
        files = {entry.key: entry.value for entry in model.metadata_props}
    elif kind == "pt2":
        from torch.export.pt2_archive import PT2ArchiveReader

        with PT2ArchiveReader(str(path)) as archive:  # Loading the whole graph takes long.
            return json.loads(archive.read_string(f"extra/{formats.METADATA_KEY}"))
    else:
        torch.jit.load(path, _extra_files=files)
    return json.loads(files[formats.METADATA_KEY])


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[MARKS.get(kind, pytest.mark.release), pytest.mark.lowest_versions]) for kind in FILES],
)
def test_agrees_with_the_detector_on_a_real_scan(request, tmp_path, kind):
    path, model = tmp_path / FILES[kind], load_model()
    if kind in ("pt2", "onnx") and torch.__version__ < "2.11":
        with pytest.raises(NoduleNetError, match="or export TorchScript"):
            export_model(path)
        return
    # Graphs take minutes to make, so one is made of each `forward`.
    assert export_model(path, native_ops=kind == "native", findings=kind == "onnx").candidates >= 4
    metadata = stored_metadata(kind, path)
    assert metadata["calibration"]["default_threshold"] == model.card.calibration.default_threshold
    assert metadata["model_sha256"] == model.sha256 and "LIDC" in metadata["credit"]
    assert "not_hounsfield" in metadata["warnings"]
    how = ("torchscript", model, library.PATHS["cpu"]) if kind == "native" else (kind, model, None)
    whole = request.getfixturevalue("real_scan").axial()
    slab = whole.hu[AROUND_THE_NODULE]
    scans = [Scan(slab, whole.grid.crop((AROUND_THE_NODULE.start, 0, 0), slab.shape))]
    assert check_export(path, *how, scans, metadata["input_names"]).candidates >= 1


@pytest.mark.slow
@pytest.mark.lowest_versions
def test_scripted_with_hundreds_of_candidates_and_with_none():
    detection = load_model().pipeline()
    scripted = torch.jit.script(use_fallback_ops(detection))
    assert [list(output.shape) for output in scripted(torch.full((1, 2, 3), -1000.0), torch.ones(3))] == [
        [0, 6],
        [0],
        [0, 16, 16, 16],
        [0, 3],
    ]
    ball = (torch.stack(torch.meshgrid(*[torch.arange(16) - 7.5] * 3, indexing="ij")).norm(dim=0) < 3) * 900.0 - 850
    candidates = scripted.propose(ball.repeat(5, 6, 7), torch.ones(3), torch.zeros(2, 24, 24, 32))
    assert len(candidates) >= 150


@pytest.mark.slow
def test_a_wrong_export_is_not_written(tmp_path, monkeypatch):
    write = formats.WRITERS["torchscript"]

    def slightly_off(detection, *arguments):
        detection.pipeline.intercept += 0.01
        return write(detection, *arguments)

    monkeypatch.setitem(formats.WRITERS, "torchscript", slightly_off)
    with pytest.raises(NoduleNetError, match="not exact enough"):
        export_model(tmp_path / "model.pt")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.release
def test_the_documented_cpp_program(tmp_path, crop):
    (tmp_path / "detect.cpp").write_text(
        re.search(r"```cpp\n(.*?)```", (ROOT / "docs/exported-models.md").read_text(), re.S)[1]
    )
    linking = [
        f"-L{TORCH / 'lib'}",
        f"-Wl,-rpath,{TORCH / 'lib'}",
        "-Wl,--no-as-needed",
        "-ltorch",
        "-ltorch_cpu",
        "-lc10",
        "-ldl",
    ]
    subprocess.run(
        ["g++", "-std=c++20", f"-I{TORCH / 'include'}", "detect.cpp", *linking, "-o", "detect"],
        cwd=tmp_path,
        check=True,
    )
    hu, spacing = volume_tensors(crop.scan)
    hu.float().numpy().tofile(tmp_path / "ct.raw")
    boxes, scores, *_ = load_model().pipeline()(hu, spacing)
    for native in (False, True):
        detection = load_model().pipeline()
        content = formats.WRITERS["torchscript"](detection if native else use_fallback_ops(detection), "{}")
        (tmp_path / "model.pt").write_bytes(content)
        arguments = ["model.pt", "ct.raw", *hu.shape, *spacing.tolist(), *[library.PATHS["cpu"]] * native]
        lines = subprocess.check_output(["./detect", *map(str, arguments)], cwd=tmp_path, text=True).splitlines()
        assert list(map(float, lines[0].split())) == pytest.approx([scores[0].item(), *boxes[0].tolist()], abs=1e-3)


@pytest.mark.slow
@pytest.mark.lowest_versions
def test_all_outputs_by_name_are_the_detectors(chest):
    found = torch.jit.script(NamedCandidates(load_model()))(*volume_tensors(chest.scan))
    nodule = Detector.load(device="cpu", precision="float32")(chest.scan)[0]
    assert list(found) == [
        "boxes",
        "scores",
        "masks",
        "types",
        "calcified",
        "spiculated",
        "solid_diameter_mm",
        "pleura_mm",
        "measured_core_mm",
    ]
    for name in list(found)[4:]:
        assert float(found[name][0]) == pytest.approx(getattr(nodule, name), abs=0.06)


def test_a_full_disk_is_a_message_and_leaves_nothing(tmp_path, monkeypatch):
    def until_full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", until_full)
    with pytest.raises(NoduleNetError, match="No space left"):
        export_model(tmp_path / "model.pt", RELEASE_1 / "model.safetensors")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_an_empty_volume_and_a_cast_model_get_one_clear_message():
    scripted = torch.jit.script(use_fallback_ops(Candidates(load_model())))
    for cast, volume, message in (
        (torch.float32, torch.zeros(0, 8, 8), "the volume is empty"),
        (torch.float16, torch.zeros(8, 8, 8), "runs in float32 only"),
    ):
        scripted.to(cast)
        for call, geometry in ((scripted, torch.ones(3)), (scripted.findings, torch.eye(4))):
            with pytest.raises(torch.jit.Error, match=f"ValueError: .*{message}"):
                call(volume.to(cast), geometry.to(cast))
