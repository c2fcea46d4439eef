"""Asking another system by DICOM's own protocol: C-STORE, C-FIND and C-MOVE."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydicom import Dataset
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, evt
from pynetdicom.association import Association

from nodulenet.service.outbox import Delivered
from nodulenet.service.peers import CONNECT_SECONDS, DicomAddress, PeerError, UnansweredError, tune_socket
from nodulenet.service.settings import NodeSettings

_FIND = UID("1.2.840.10008.5.1.4.1.2.2.1")  # Study Root
_MOVE = UID("1.2.840.10008.5.1.4.1.2.2.2")
_LONGEST_MOVE_SECONDS = 600  # Some archives say nothing until the last image has gone.
_SUCCESS = 0x0000
_GOING_ON = (0xFF00, 0xFF01)
_PARTLY_MOVED = 0xB000
WARNINGS = range(0xB000, 0xC000)
_STORED_ALL_THE_SAME = (0x0001, 0x0107, 0x0111, 0x0116)  # other warnings, or a duplicate
_OUT_OF_RESOURCES = range(0xA700, 0xA800)
_OWN_FAULTS = (0x0110, 0x0213)


class Receipt(NamedTuple):
    """What came of sending one object, and why."""

    state: Delivered
    reason: str = ""


NO_ANSWER = Receipt(Delivered.PENDING, "no answer")


def receipt_of(status: int) -> Receipt:
    """From a status of C-STORE."""
    if status == _SUCCESS or status in WARNINGS or status in _STORED_ALL_THE_SAME:
        return Receipt(Delivered.SENT)
    may_pass = status in _OUT_OF_RESOURCES or status in _OWN_FAULTS
    return Receipt(Delivered.PENDING if may_pass else Delivered.REFUSED, f"status 0x{status:04X}")


def _why_not(association: Association) -> str:
    return "it rejects the association" if association.is_rejected else "it cannot be reached"


class DicomPeer:
    """Each call has an association of its own."""

    def __init__(self, address: str, settings: NodeSettings) -> None:
        self.address = DicomAddress.of(address)
        self.settings = settings

    @contextmanager
    def _associated(self, classes: Sequence[UID], answer_seconds: float) -> Iterator[Association]:
        title, host, port = self.address
        ae = AE(self.settings.ae_title)
        ae.connection_timeout = CONNECT_SECONDS
        ae.acse_timeout = self.settings.timeout_seconds
        ae.dimse_timeout = answer_seconds
        ae.network_timeout = answer_seconds
        for kind in dict.fromkeys(classes):
            ae.add_requested_context(kind, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
        tls = (self.settings.tls(as_server=False), host) if self.settings.send_tls else None
        handlers: list[Any] = [(evt.EVT_CONN_OPEN, tune_socket)]
        association = ae.associate(host, port, ae_title=title, tls_args=tls, evt_handlers=handlers)
        try:
            yield association
        finally:
            association.release()

    def store(self, datasets: Sequence[Dataset], may_send: Callable[[], bool]) -> Iterator[Receipt]:
        """One for each in turn. It ends early if the peer hangs up, or if `may_send` says no."""
        with self._associated([each.SOPClassUID for each in datasets], self.settings.timeout_seconds) as association:
            refused = {context.abstract_syntax for context in association.rejected_contexts}
            was_established = association.is_established
            for dataset in datasets:
                if dataset.SOPClassUID in refused:
                    yield Receipt(Delivered.REFUSED, f"it takes no {dataset.SOPClassUID.name}")
                elif not was_established:
                    yield Receipt(Delivered.PENDING, _why_not(association))
                elif not may_send():
                    return
                elif (status := association.send_c_store(dataset).get("Status")) is None:
                    yield NO_ANSWER
                    return
                else:
                    yield receipt_of(status)

    def _answers(self, kind: UID, query: Dataset, seconds: float) -> list[Dataset]:
        answers = []
        with self._associated([kind], seconds) as association:
            if not association.is_established:
                raise PeerError(_why_not(association))
            if kind == _FIND:
                responses = association.send_c_find(query, kind)
            else:
                responses = association.send_c_move(query, self.settings.ae_title, kind)
            for response, answer in responses:
                status = response.get("Status")
                if status is None:
                    raise UnansweredError("no answer")
                if status == _PARTLY_MOVED and response.get("NumberOfFailedSuboperations") == 0:
                    break  # Every image has gone, some with a warning.
                if status not in (_SUCCESS, *_GOING_ON):
                    raise PeerError(
                        "some images were not sent" if status == _PARTLY_MOVED else f"status 0x{status:04X}"
                    )
                if answer is not None:
                    answers.append(answer)
        return answers

    def find(self, query: Dataset) -> list[Dataset]:
        """The studies or the series that fit. Raises `PeerError`."""
        return self._answers(_FIND, query, self.settings.timeout_seconds)

    def fetch(self, query: Dataset, on_instance: Callable[[bytes], object]) -> None:
        """Has a series sent to the node's own listener, and so not to `on_instance`. Raises `PeerError`."""
        self._answers(_MOVE, query, _LONGEST_MOVE_SECONDS)
