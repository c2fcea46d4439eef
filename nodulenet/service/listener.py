"""C-ECHO and C-STORE."""

import logging
import socket
import ssl
import threading
import time
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from pydicom.uid import UID
from pynetdicom import AE, AllStoragePresentationContexts, _config, build_context, evt, register_uid
from pynetdicom.pdu_primitives import A_RELEASE
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from nodulenet.core.errors import NoduleNetError
from nodulenet.io.dicom.pixels import TRANSFER_SYNTAXES
from nodulenet.service.inbox import FullError, Inbox, Shipment, name_from
from nodulenet.service.peers import tune_socket
from nodulenet.service.settings import NodeSettings

SUCCESS = 0x0000
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000
_CLASSES = {Verification, *(context.abstract_syntax for context in AllStoragePresentationContexts)}
_STANDARD_ROOT = "1.2.840.10008."
_STORAGE_ROOT = "1.2.840.10008.5.1.4.1.1."
# Of a rejection: the result, the source and the reason.
_UNKNOWN_CALLER = (1, 1, 3)
_TOO_MANY = (2, 3, 2)
_PDU_BYTES = 1 << 20
_MOST_CONNECTIONS = 1000  # also those that have not said yet what they want
_LONGEST_STALL_SECONDS = 5


def _is_taken(sop_class: UID) -> bool:
    """Retired and makers' own classes too: a sender may give a whole study up if one object is turned down."""
    is_named_storage = "Storage" in sop_class.name and "Commitment" not in sop_class.name
    is_storage = sop_class.startswith(_STORAGE_ROOT) or is_named_storage or not sop_class.startswith(_STANDARD_ROOT)
    if is_storage and sop_class not in _CLASSES:
        register_uid(sop_class, f"Other{name_from(sop_class)}", StorageServiceClass)
        _CLASSES.add(sop_class)
    return sop_class in _CLASSES


class _Server(ThreadedAssociationServer):
    """The library shakes hands for TLS in the one thread that accepts, where a silent peer stops all others."""

    daemon_threads = True
    request_queue_size = 128
    tls: ssl.SSLContext | None = None
    last_turn = 0.0

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(self.ae.acse_timeout)
            if not request.recv(1, socket.MSG_PEEK):
                raise ConnectionError
            request = self.tls.wrap_socket(request, server_side=True) if self.tls else request
        except OSError:
            request.close()
            return
        super().process_request_thread(request, client_address)

    def service_actions(self) -> None:
        self.last_turn = time.monotonic()
        super().service_actions()


@dataclass
class _Caller:
    shipment: Shipment
    unstored_bytes: int = 0


class Listener:
    """It listens from when it is made until it is stopped."""

    def __init__(self, settings: NodeSettings, inbox: Inbox) -> None:
        self.settings = settings
        self.inbox = inbox
        self._callers: WeakKeyDictionary[Any, _Caller] = WeakKeyDictionary()  # by association
        self._admitting = threading.Lock()
        _config.LOG_HANDLER_LEVEL = "none"
        logging.getLogger("pynetdicom").setLevel(logging.CRITICAL + 1)  # Its messages quote what it was sent.
        self._ae = AE(settings.ae_title)
        self._ae.maximum_associations = _MOST_CONNECTIONS
        self._ae.maximum_pdu_size = _PDU_BYTES
        self._ae.acse_timeout = settings.timeout_seconds
        self._ae.dimse_timeout = settings.timeout_seconds
        self._ae.network_timeout = settings.timeout_seconds
        self._ae.add_supported_context(Verification)
        handlers: list[Any] = [
            (evt.EVT_CONN_OPEN, tune_socket),
            (evt.EVT_REQUESTED, self._on_request),
            (evt.EVT_DATA_RECV, self._on_data),
            (evt.EVT_DATA_SENT, self._acknowledge_at_once),
            (evt.EVT_C_STORE, self._on_store),
            (evt.EVT_ACSE_RECV, self._on_control),
        ]
        tls = settings.tls(as_server=True) if settings.tls_cert else None
        address = settings.host, settings.dicom_port
        try:
            server = self._ae.make_server(address, evt_handlers=handlers, server_class=_Server)
        except OSError as error:
            where = f"{settings.host}:{settings.dicom_port}"
            raise NoduleNetError(f"Cannot listen for DICOM on {where} ({error}).", "--dicom-port") from error
        assert isinstance(server, _Server)
        self._server = server
        self._server.tls = tls
        self._server.last_turn = time.monotonic()
        self._ae._servers.append(self._server)  # as `start_server` does, which takes no class of one's own
        self.port: int = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    @property
    def is_accepting(self) -> bool:
        """Whether its socket is open, and the loop that accepts on it still turns."""
        return self._server.fileno() >= 0 and time.monotonic() - self._server.last_turn < _LONGEST_STALL_SECONDS

    def _acknowledge_at_once(self, event: Any) -> None:
        """A sender that delays small packets, as DCMTK may, waits for this at the start of every image."""
        if hasattr(socket, "TCP_QUICKACK") and event.assoc.dul.socket.socket:
            event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def _rejection(self, association: Any) -> tuple[int, int, int] | None:
        """With none, the association is admitted. Only admitted ones count against the limit."""
        caller = association.requestor
        title = caller.primitive.calling_ae_title.strip()
        if self.settings.allow and {title, f"{title}@{caller.address}"}.isdisjoint(self.settings.allow):
            self.inbox.monitor.log("caller refused", address=caller.address)
            return _UNKNOWN_CALLER
        with self._admitting:
            if sum(other.is_alive() for other in self._callers) >= self.settings.max_associations:
                return _TOO_MANY
            self._callers[association] = _Caller(Shipment(f"{caller.address} {caller.port} {association.name}"))
        return None

    def _on_request(self, event: Any) -> None:
        if rejection := self._rejection(event.assoc):
            event.assoc.acse.send_reject(*rejection)
            event.assoc.kill()
            return
        # In the sender's own order, since it may be unable to convert what it has.
        offered: dict[str, dict[str, None]] = {}
        for context in event.assoc.requestor.primitive.presentation_context_definition_list:
            readable = dict.fromkeys(syntax for syntax in context.transfer_syntax if syntax in TRANSFER_SYNTAXES)
            if readable and _is_taken(context.abstract_syntax):
                offered.setdefault(context.abstract_syntax, {}).update(readable)
        event.assoc.acceptor.supported_contexts = [build_context(kind, list(own)) for kind, own in offered.items()]

    def _on_data(self, event: Any) -> None:
        """An object is gathered in memory, so one that never ends must be cut off."""
        if caller := self._callers.get(event.assoc):
            caller.unstored_bytes += len(event.data)
            if caller.unstored_bytes > self.settings.max_upload_bytes:
                event.assoc.dul.socket.close()

    def _on_store(self, event: Any) -> int:
        caller = self._callers[event.assoc]
        caller.unstored_bytes = 0
        try:
            self.inbox.add_instance(event.encoded_dataset(), caller.shipment)
        except NoduleNetError as error:
            self.inbox.monitor.log("image refused", reason=str(error))
            if not isinstance(error, FullError):
                return CANNOT_UNDERSTAND
            caller.shipment.lacks_an_image = True
            return OUT_OF_RESOURCES
        return SUCCESS

    def _on_control(self, event: Any) -> None:
        """Before a release is answered, so that a sender who has its answer knows that the end is on the disk."""
        if isinstance(event.primitive, A_RELEASE) and (caller := self._callers.get(event.assoc)):
            self.inbox.end(caller.shipment)

    def stop(self) -> None:
        """Open associations are aborted."""
        self._ae.shutdown()
