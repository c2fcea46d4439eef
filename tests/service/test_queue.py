import io
import time

import pytest
from support.dicom import slices_of

from nodulenet.service.inbox import FullError, Inbox
from nodulenet.service.monitoring import Monitor
from nodulenet.service.queue import DONE, PENDING, SENT, Queue, Verdict
from nodulenet.service.settings import NodeSettings


@pytest.fixture
def queue(tmp_path):
    return Queue(tmp_path / "queue.sqlite")


def test_a_slice_that_comes_during_processing_voids_the_verdict(queue):
    queue.add_image("study", "1", "", settle=0)
    taken = queue.take()
    queue.add_image("study", "2", "", settle=0)
    assert not queue.finish(taken, Verdict(DONE, files=("sr",)), ["pacs"]) and queue.deliveries() == []
    assert queue.finish(queue.take(), Verdict(DONE, files=("sr",)), ["pacs"]) and queue.take() is None


def test_pauses_grow_across_restarts_and_images_wait_for_them(queue, tmp_path):
    queue.add_image("study", "1", "", settle=0)
    queue.finish(queue.take(), Verdict(DONE, files=("sr",)), ["pacs"])
    pauses = []
    for _ in range(12):
        queue = Queue(tmp_path / "queue.sqlite")
        before = time.time()
        queue.record_delivery(queue.deliveries()[0], PENDING, "down")
        pauses.append(queue.deliveries()[0]["due"] - before)
    assert pauses == pytest.approx([1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900], abs=0.5)
    assert queue.expired(0) == []
    queue.record_delivery(queue.deliveries()[0], SENT, "")
    assert queue.expired(0) == ["study"] and queue.expired(60) == []


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_uids_never_become_paths_and_a_failed_write_is_not_acknowledged(queue, tmp_path, crop, monkeypatch):
    inbox = Inbox(NodeSettings(output=tmp_path / "out", min_free_mb=0), queue, Monitor(queue))
    files = [io.BytesIO(), io.BytesIO()]
    for one, file in zip(slices_of(crop.scan, StudyInstanceUID="../../../up"), files):
        one.save_as(file, enforce_file_format=True)
    inbox.add_instance(files[0].getvalue(), "../../x", "sender")

    def full(handle):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(FullError, match="No space"):
        inbox.add_instance(files[1].getvalue(), "2", "sender")
    (stored,) = tmp_path.rglob("*.dcm")
    assert stored.parents[1] == tmp_path / "out/.service/images" and queue.studies()[0]["version"] == 1


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["--host", "0.0.0.0"], "needs a token and a list"), (["--send-to", "pacs:104"], "neither AET@HOST:PORT")],
)
def test_unsafe_settings_are_refused(cli, tmp_path, arguments, reason):
    status, _, errors = cli("serve", "-o", tmp_path, *arguments)
    assert status == 2 and reason in errors
