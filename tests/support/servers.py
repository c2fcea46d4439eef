"""Real processes on loopback: our own commands, and Orthanc as the PACS."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pydicom
import pytest

ORTHANC, DICOMWEB = Path("/usr/sbin/Orthanc"), Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=120):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def dcmtk(program, *arguments):
    """pynetdicom installs programs of the same names beside Python."""
    folders = [folder for folder in os.get_exec_path() if Path(folder, "dcmdump").exists()]
    if not folders:
        pytest.skip("DCMTK is not installed")
    return subprocess.run([Path(folders[0], program), *map(str, arguments)], capture_output=True, text=True)


def children(process):
    return [
        int(pid) for file in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in file.read_text().split()
    ]


class Running:
    def __init__(self, process, log):
        self.process, self.log = process, log
        found = eventually(
            lambda: (
                re.search(r"(https?://[\d.:]+)/(?:\?token=(\w+))?[ \"]", log.read_text()) or process.poll() is not None
            )
        )
        assert process.poll() is None, log.read_text()
        self.url, self.token = found.groups()
        headers = {"authorization": f"Bearer {self.token}"} if self.token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def page(self, path="/"):
        """An address that signs in."""
        return f"{self.url}{path}{'&' if '?' in path else '?'}token={self.token}"

    def steps(self):
        return [json.loads(line) for line in self.log.read_text().splitlines(keepends=True) if line.endswith("}\n")]

    @property
    def dicom_port(self):
        return next(step["dicom_port"] for step in self.steps() if step["step"] == "listening")

    def store(self, folder, *options):
        return dcmtk("storescu", *options, "-aec", "NODULENET", "+sd", "127.0.0.1", self.dicom_port, folder)

    def jobs(self, count, *states):
        """Waits until there are that many jobs, each in one of these states."""

        def settled():
            jobs = self.http.get("/api/jobs").json()
            return len(jobs) == count and all(job["state"] in (states or ("done",)) for job in jobs) and jobs

        return eventually(settled)


@contextmanager
def started(log, *arguments):
    """`nodulenet` with these arguments, on any free port."""
    with open(log, "w") as file:
        command = [sys.executable, "-m", "nodulenet", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    try:
        yield Running(process, log)
    finally:
        process.kill()
        process.wait()


class Pacs:
    def __init__(self, http, dicom_port):
        self.http, self.address, self.dicomweb = http, f"ORTHANC@127.0.0.1:{dicom_port}", f"{http.base_url}/dicom-web"

    def instances(self):
        files = [self.http.get(f"/instances/{id}/file").content for id in self.http.get("/instances").json()]
        return [pydicom.dcmread(io.BytesIO(file)) for file in files]


@contextmanager
def orthanc(folder, dicom_port=None, **settings):
    if not (ORTHANC.exists() and DICOMWEB.exists()):
        pytest.skip("Orthanc and its DICOMweb plugin are not installed")
    folder.mkdir()
    port, dicom_port = free_port(), dicom_port or free_port()
    settings |= {"HttpPort": port, "DicomPort": dicom_port, "Plugins": [str(DICOMWEB)], "RemoteAccessAllowed": False}
    subprocess.run(
        ["g++", "-shared", "-fPIC", Path(__file__).with_name("loopback.cpp"), "-o", folder / "loopback.so"], check=True
    )
    environment = os.environ | {"LD_PRELOAD": str(folder / "loopback.so")}
    (folder / "orthanc.json").write_text(json.dumps(settings))
    with open(folder / "log", "w") as log:
        process = subprocess.Popen([ORTHANC, "orthanc.json"], cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        eventually(lambda: "Orthanc has started" in (folder / "log").read_text())
        yield Pacs(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False), dicom_port)
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)
