from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation
from support.scans import itk_image

from nodulenet import Detector, Scan
from nodulenet.core.errors import NoduleNetError, UsageError
from nodulenet.core.phantom import ellipsoid_share, make_phantom
from nodulenet.core.scan import Grid
from nodulenet.inference.measuring import volume_tensors
from nodulenet.model.model_file import load_model
from nodulenet.model.pipeline.candidates import candidate_logits
from nodulenet.model.pipeline.devices import true_float32
from nodulenet.ops import library


def nearest(findings, centre):
    return min(findings, key=lambda nodule: np.linalg.norm(np.subtract(nodule.center_mm, centre)))


@pytest.fixture(scope="module")
def findings(detector, chest):
    return detector(chest.scan)


def test_a_phantoms_nodules_are_placed_and_measured(findings, chest):
    for label, (centre, diameter) in enumerate(zip(chest.centers_mm, chest.diameters_mm), 1):
        nodule = nearest(findings, centre)
        assert nodule.center_mm == pytest.approx(centre, abs=0.6) and nodule.lung == (
            "left" if centre[0] > 0 else "right"
        )
        assert (nodule.diameter_mm, nodule.mean_diameter_mm) == pytest.approx((diameter,) * 2, abs=0.7)
        assert np.mean(nodule.box_mm, 0) == pytest.approx(centre, abs=1.5)
        inside = findings.instance_mask() == nodule.label
        assert inside[chest.labels == label].mean() > 0.85 and nodule.max_hu == chest.scan.hu[inside].max()
        assert inside.sum() * chest.scan.grid.voxel_volume == pytest.approx(nodule.volume_mm3, abs=2)


def test_another_axis_order_gives_the_same_findings(detector, findings, chest):
    image = sitk.DICOMOrient(itk_image(chest.scan.hu, chest.scan.grid.origin, chest.scan.grid.steps), "AIR")
    turned = detector(image)
    for ours, theirs in zip(turned, findings, strict=True):
        assert ours.center_mm == pytest.approx(theirs.center_mm, abs=0.01) and ours.lung == theirs.lung
    mask = sitk.GetImageFromArray(turned.instance_mask())
    mask.CopyInformation(image)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.DICOMOrient(mask, "LPS")), findings.instance_mask())


def test_an_oblique_grid(detector, crop):
    turn, grid = Rotation.from_euler("xyz", (20, 10, -30), degrees=True), crop.scan.grid
    found = detector(replace(crop.scan, grid=Grid(grid.shape, turn.apply(grid.origin), turn.apply(grid.steps))))
    assert found[0].center_mm == pytest.approx(turn.apply(crop.centers_mm[0]), abs=0.6)


def test_an_array_with_simpleitks_geometry(detector, crop):
    image = sitk.DICOMOrient(itk_image(crop.scan.hu, crop.scan.grid.origin, crop.scan.grid.steps), "AIR")
    geometry = {"origin_lps": image.GetOrigin(), "direction": image.GetDirection()}
    scan = Scan.from_array(sitk.GetArrayFromImage(image), spacing_zyx=image.GetSpacing()[::-1], **geometry)
    assert detector(scan)[0].center_mm == pytest.approx(crop.centers_mm[0], abs=0.6)


def test_a_nodule_cut_by_the_border_is_measured_inside_it_and_warns(detector, crop):
    hu = crop.scan.hu[:, : round(crop.scan.grid.to_voxels(crop.centers_mm[0] + (0, 3.5, 0))[1])]
    cut = replace(crop.scan, hu=hu, grid=crop.scan.grid.crop((0, 0, 0), hu.shape))
    found, whole = detector(cut, 0), detector(crop.scan)
    assert 0.75 < found[0].volume_mm3 / whole[0].volume_mm3 < 1
    assert "Nodule 1 reaches the edge" in found.warnings[0] and whole.warnings == ()
    # An export has only these tensors to take the size from.
    boxes, _, masks, _ = detector.pipeline(*volume_tensors(cut))
    voxels = float(masks[0].mean() * (boxes[0, 3:] - boxes[0, :3]).prod())
    assert voxels * cut.grid.voxel_volume == pytest.approx(found[0].volume_mm3, abs=1)


def test_the_lung_filter_and_whole_volume(detector, chest):
    hu = np.pad(chest.scan.hu, ((0, 0), (0, 0), (0, 50)), constant_values=-1000)
    scan = replace(chest.scan, hu=hu, grid=chest.scan.grid.crop((0, 0, 0), hu.shape))
    centre = scan.grid.to_world((27, 70, hu.shape[2] - 22))
    region, share = ellipsoid_share(scan.grid, centre, np.full(3, 5.0))
    hu[region] += (share * 1040).astype(np.int16)
    assert nearest(detector(scan, whole_volume=True), centre).center_mm == pytest.approx(centre, abs=1)
    assert nearest(detector(scan, 0), centre).center_mm != pytest.approx(centre, abs=10)


def test_cut_off_lungs_and_thick_slices_warn(detector):
    scan = make_phantom(0, (), (130, 160, 220), (5, 1.5, 1.5)).scan
    thick, cut = detector(replace(scan, hu=scan.hu[9:], grid=scan.grid.crop((9, 0, 0), scan.hu[9:].shape))).warnings
    assert "5 mm apart" in thick and "cut off at the bottom of" in cut


def test_a_nodule_exactly_at_the_threshold_has_its_mask(detector, findings, chest):
    assert detector(chest.scan, findings[1].probability).nodules == findings.nodules[:2]


def test_thresholds(detector):
    by_rate = [detector.threshold_for(false_positives=rate) for rate in (0.125, 2, 3, 8)]
    assert by_rate == sorted(by_rate, reverse=True) and by_rate[1] == pytest.approx(detector.threshold_for())
    for arguments in ((1.5, None), (None, 100), (0.5, 1)):
        with pytest.raises(UsageError):
            detector.threshold_for(*arguments)


def test_a_model_trained_without_masks_or_types_claims_neither(crop):
    model = load_model()
    calibration = model.card.calibration.model_copy(update={"has_masks": False, "has_types": False})
    torch.nn.init.normal_(model.network.mask_head.output.weight, std=100)
    nodule = Detector(replace(model, card=model.card.model_copy(update={"calibration": calibration})), "cpu")(
        crop.scan
    )[0]
    assert nodule.type is None and nodule.diameter_mm == pytest.approx(10, abs=1.5)


@pytest.mark.parametrize("fits", [110 * 128 * 120, 0])
def test_running_out_of_memory_shrinks_the_tiles(findings, chest, fits):
    def allocate(module, inputs):
        if inputs[0].numel() > fits:
            raise torch.OutOfMemoryError

    detector = Detector.load(device="cpu")
    detector.pipeline.proposal_generator.backbone.register_forward_pre_hook(allocate)
    if fits:
        assert [nodule.center_mm for nodule in detector(chest.scan)] == [
            pytest.approx(n.center_mm, abs=0.01) for n in findings
        ]
        assert max(detector.pipeline.proposal_generator.tile) < 320
    else:
        with pytest.raises(NoduleNetError, match="smallest tile"):
            detector(chest.scan)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_gpu_finds_the_same(findings, chest, precision):
    assert_same(Detector.load(device="cuda", precision=precision)(chest.scan), findings)


def assert_same(ours, theirs):
    for one, other in zip(ours[:2], theirs[:2], strict=True):
        assert one.center_mm == pytest.approx(other.center_mm, abs=0.2)
        assert one.probability == pytest.approx(other.probability, abs=0.02)
        assert one.exact_volume_mm3 == pytest.approx(other.exact_volume_mm3, rel=0.01)


def test_the_precision_changes_no_finding(chest):
    exact, fast = (Detector.load(device="cpu", precision=name) for name in ("float32", "bfloat16"))
    assert next(fast.pipeline.proposal_generator.backbone.parameters()).dtype == torch.bfloat16
    assert_same(fast(chest.scan), exact(chest.scan))
    with pytest.raises(UsageError, match="Unknown precision 'int3'"):
        Detector.load(precision="int3")


@pytest.mark.skipif(not library.CPU, reason="int8 needs the compiled operators")
@pytest.mark.parametrize(("margin", "count"), [(-0.002, 1), (0.002, 0)])
def test_float32_decides_on_which_side_of_the_proposal_threshold_a_nodule_is(margin, count):
    scan = make_phantom(seed=3, diameters_mm=(5,), extent_mm=(40, 56, 72)).scan
    model = load_model()
    pipeline = model.pipeline()
    hu, spacing = volume_tensors(scan.axial())
    best = candidate_logits(pipeline.propose(hu, spacing, pipeline.lungs(hu, spacing))).max()
    inference = model.card.inference.model_copy(update={"proposal_threshold": float((best + margin).sigmoid())})
    model = replace(model, card=model.card.model_copy(update={"inference": inference}))
    assert [len(Detector(model, "cpu", precision)(scan)) for precision in ("float32", "int8")] == [count, count]


@pytest.mark.parametrize("part", ["backbone.encoder", "proposal_head", "roi_head", "mask_head", "output_head", "lungs"])
def test_an_overflow_is_an_error_and_never_no_nodule(chest, part):
    model = load_model()
    module = model.lungs if part == "lungs" else model.network.get_submodule(part)
    with torch.no_grad():
        next(weight for weight in module.parameters() if weight.dim() > 1).fill_(torch.inf)
    with pytest.raises(NoduleNetError, match="not finite"):
        Detector(model, "cpu")(chest.scan)


def test_progress_names_each_stage(detector, crop):
    stages = []
    detector(crop.scan, progress=stages.append)
    assert stages == ["finding the lungs", "finding candidates", "scoring candidates", "measuring"]


def test_tf32_is_off_while_any_call_runs_and_is_then_restored(detector, crop):
    convolutions = torch.backends.cudnn.conv
    before = convolutions.fp32_precision
    during = []
    with true_float32:
        detector(crop.scan)
        assert convolutions.fp32_precision == "ieee"
    with detector.pipeline.mask_predictor.register_forward_hook(lambda *_: during.append(convolutions.fp32_precision)):
        detector(crop.scan)
    assert during == ["ieee"] and convolutions.fp32_precision == before != "ieee"
