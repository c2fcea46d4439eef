"""The steps of check_gpu.sh that no command does. Each takes a device, and raises if something is wrong."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from nodulenet import Detector, NoduleNet
from nodulenet.core.phantom import make_phantom
from nodulenet.export import export_model
from nodulenet.export.agreement import as_nibabel
from nodulenet.inference.measuring import volume_tensors
from nodulenet.ops import layernorm, nms, roi_align

CHEST = (3, (14.0, 9.0), (110.0, 130.0, 190.0), (2.0, 0.9, 1.1))


def detector(device: str) -> None:
    phantom = make_phantom(*CHEST)
    exact = sorted(Detector.load(device="cpu", precision="float32")(phantom.scan), key=lambda each: -each.diameter_mm)
    np.testing.assert_allclose([each.center_mm for each in exact], phantom.centers_mm, atol=1)
    for precision in ("float32", "bfloat16", "float16"):
        findings = Detector.load(device=device, precision=precision)(phantom.scan)
        for ours, theirs in zip(sorted(findings, key=lambda each: -each.diameter_mm), exact, strict=True):
            print(f"{precision}: {ours.probability:.4f} and {ours.exact_volume_mm3:.1f} mm3", end="; ")
            print(f"the CPU's float32: {theirs.probability:.4f} and {theirs.exact_volume_mm3:.1f} mm3")
            np.testing.assert_allclose(ours.center_mm, theirs.center_mm, atol=0.2)
            np.testing.assert_allclose(ours.probability, theirs.probability, atol=0.02)
            np.testing.assert_allclose(ours.exact_volume_mm3, theirs.exact_volume_mm3, rtol=0.01)


def export(device: str) -> None:
    phantom = make_phantom(*CHEST)
    with tempfile.TemporaryDirectory() as folder:
        export_model(Path(folder, "model.pt"))
        module = torch.jit.load(Path(folder, "model.pt"), map_location=device)
    with torch.no_grad():
        boxes = module(*(tensor.to(device) for tensor in volume_tensors(phantom.scan)))[0][:2].cpu().numpy()
        found = module.findings(*(torch.from_numpy(values).to(device) for values in as_nibabel(phantom.scan).values()))
    np.testing.assert_allclose(sorted(found["center_mm"].tolist()), sorted(phantom.centers_mm.tolist()), atol=1)
    assert not found["warnings"].any() and len(found["mask"].unique()) == 1 + len(phantom.centers_mm)
    centres = phantom.scan.grid.to_world((boxes[:, :3] + boxes[:, 3:]) / 2)
    np.testing.assert_allclose(sorted(centres.tolist()), sorted(phantom.centers_mm.tolist()), atol=1)


def timing(device: str) -> None:
    large = {"extent_mm": (350, 420, 420), "spacing_zyx": (2.5, 420 / 512, 420 / 512)}
    scan = (make_phantom(*CHEST) if device == "cpu" else make_phantom(**large)).scan  # The CPU only rehearses.
    models = (Detector.load(device=device, precision=name) for name in ("float32", "bfloat16"))
    for precision, model in {model.precision: model for model in models}.items():
        seconds = []
        for _ in range(3):
            started = time.perf_counter()
            model(scan)
            seconds.append(time.perf_counter() - started)
        print(f"{precision}: {statistics.median(seconds):.2f} s a scan in memory; the first {seconds[0]:.2f} s")


def collectives(device: str) -> None:
    """A step of DDP and the gathering that training uses, through NCCL. One rank is enough to run its kernels."""
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        model = DistributedDataParallel(NoduleNet().to(device))
        images = torch.randn(2, 1, 32, 32, 32, device=device) * 300 - 500
        sum(model(images, [{"boxes": torch.tensor([[12.0, 12, 12, 20, 20, 20]])}] * 2).values()).backward()
        gathered = [None]
        torch.distributed.all_gather_object(gathered, "rank 0")
        assert gathered == ["rank 0"] and all(each.grad.isfinite().all() for each in model.module.backbone.parameters())
        torch.distributed.destroy_process_group()


def operators(device: str) -> None:
    """Every kernel at awkward sizes, against the CPU, and little else: a sanitizer is slow."""

    def results(where: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        corners = torch.rand(131, 3) * 12 - 2
        boxes = torch.cat([corners, corners + 5 * torch.rand(131, 3)], 1).to(where)
        found = [nms(boxes, torch.rand(131).to(where), 0.1)]
        for layout in (torch.contiguous_format, torch.channels_last_3d):
            features = torch.randn(1, 5, 7, 9, 11).to(where, memory_format=layout).requires_grad_()
            pooled = roi_align(features, [boxes[:9]], (2, 3, 4), 1.0, 2)
            found += [pooled, *torch.autograd.grad(pooled.square().sum(), features)]
        for width in (3, 16, 33, 1025):
            inputs = [torch.randn(shape).to(where).requires_grad_() for shape in ((67, width), width, width)]
            normalised = layernorm(*inputs, activation="silu")
            found += [normalised, *torch.autograd.grad(normalised.square().sum(), inputs)]
        return found

    torch.testing.assert_close(results(device), results("cpu"), rtol=1e-3, atol=1e-2, check_device=False)


if __name__ == "__main__":
    {step.__name__: step for step in (detector, export, timing, collectives, operators)}[sys.argv[1]](sys.argv[2])
