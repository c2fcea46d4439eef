"""`nodulenet serve` between DCMTK's storescu and Orthanc: large studies, then many small ones. Linux only."""

import argparse
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from predict import on_the_benchmark_grid
from pydicom.uid import generate_uid

from nodulenet import read_scan
from nodulenet.core.phantom import make_phantom

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.dicom import save, slices_of
from support.servers import children, eventually, orthanc, started


def resident_gb(process) -> float:
    states = [Path(f"/proc/{pid}/status").read_text() for pid in (process.pid, *children(process))]
    return sum(int(re.search(r"VmRSS:\s*(\d+)", state)[1]) for state in states) / 1e6


def new_study(scan, folder: Path) -> Path:
    return save(slices_of(scan, StudyInstanceUID=generate_uid(), PatientID=folder.name), folder)


def show_one_study(node, scan, folder: Path, count: int) -> None:
    study = new_study(scan, folder / f"large{count}")
    before = time.perf_counter()
    assert node.store(study).returncode == 0
    receiving = time.perf_counter() - before
    node.jobs(count)
    times = {step["step"]: datetime.fromisoformat(step["time"]) for step in node.steps()}
    sending = (times["sent"] - times["processing"]).total_seconds()
    print(f"{len(scan.hu)} slices: received in {receiving:.1f} s; results sent {sending:.1f} s after settling")


def show_many_studies(node, pacs, folder: Path, count: int) -> None:
    scan = make_phantom(3, (14, 9), (110, 130, 190), (2.5, 1.0, 1.0)).scan
    studies = [new_study(scan, folder / f"small{index}") for index in range(count)]
    earlier = len(pacs.http.get("/studies").json())
    before = time.perf_counter()
    memory = {}

    def are_all_back() -> bool:
        back = len(pacs.http.get("/studies").json()) - earlier
        memory[back * 4 // count] = round(resident_gb(node.process), 2)
        return back == count

    with ThreadPoolExecutor(4) as senders:
        sent = senders.map(node.store, studies)
        eventually(are_all_back, 3600)
    assert all(each.returncode == 0 for each in sent)
    node.jobs(earlier + count)
    reports = pacs.http.post("/tools/find", json={"Level": "Series", "Query": {"Modality": "SR"}}).json()
    print(
        f"{count} studies from four senders: {len(reports) - earlier} reports in {time.perf_counter() - before:.0f} s"
    )
    print(f"  GB in all of the node's processes, after each quarter: {list(memory.values())[:4]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", help="a chest CT, which is resampled to 300 slices")
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    chest = read_scan(args.scan) if args.tiny else on_the_benchmark_grid(read_scan(args.scan), slices=300)
    with tempfile.TemporaryDirectory() as name, orthanc(Path(name, "pacs")) as pacs:
        settings = (
            "-o",
            Path(name, "out"),
            "--dicom-port",
            0,
            "--settle",
            0.5 if args.tiny else 3,
            "--send-to",
            pacs.address,
        )
        with started(Path(name, "log"), "serve", *settings) as node:
            for count in (1,) if args.tiny else (1, 2, 3):
                show_one_study(node, chest, Path(name), count)
            if args.studies:
                show_many_studies(node, pacs, Path(name), 1 if args.tiny else args.studies)
