"""C-ECHO and C-STORE."""

import logging
import socket
import ssl
from typing import Any

from pynetdicom import AE, AllStoragePresentationContexts, _config, build_context, evt, register_uid
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from nodulenet.base.errors import NoduleNetError
from nodulenet.io.dicom.pixels import TRANSFER_SYNTAXES
from nodulenet.service.inbox import FullError, Inbox, digest_of
from nodulenet.service.settings import NodeSettings

SUCCESS = 0x0000
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000
_CLASSES = {Verification, *(context.abstract_syntax for context in AllStoragePresentationContexts)}
_PERMANENT = 1
_BY_USER = 1
_UNKNOWN_CALLER = 3
_PDU_BYTES = 1 << 20


def tls_context(settings: NodeSettings, as_server: bool) -> ssl.SSLContext:
    """With `tls_ca`, the other side must show a certificate that it has signed."""
    try:
        purpose = ssl.Purpose.CLIENT_AUTH if as_server else ssl.Purpose.SERVER_AUTH
        context = ssl.create_default_context(purpose, cafile=settings.tls_ca)
        if settings.tls_cert:
            context.load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise NoduleNetError(f"The TLS certificate, key or authority cannot be loaded ({error}).") from error
    if settings.tls_ca:
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _is_taken(sop_class: str) -> bool:
    """Makers' own classes too: a sender may give a whole study up if one of its objects is turned down."""
    if sop_class not in _CLASSES and not sop_class.startswith("1.2.840.10008."):
        register_uid(sop_class, f"Private{digest_of(sop_class)}", StorageServiceClass)
        _CLASSES.add(sop_class)
    return sop_class in _CLASSES


def without_delay(event: Any) -> None:
    """Each small answer would otherwise wait 40 ms for the next."""
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class Listener:
    def __init__(self, settings: NodeSettings, inbox: Inbox) -> None:
        self.settings = settings
        self.inbox = inbox
        _config.LOG_HANDLER_LEVEL = "none"
        logging.getLogger("pynetdicom").disabled = True  # Its messages quote what it was sent.
        self._ae = AE(settings.ae_title)
        self._ae.maximum_associations = settings.max_associations
        self._ae.maximum_pdu_size = _PDU_BYTES
        self._ae.add_supported_context(Verification)
        handlers: list[Any] = [
            (evt.EVT_CONN_OPEN, without_delay),
            (evt.EVT_REQUESTED, self._on_request),
            (evt.EVT_DATA_SENT, self._acknowledge_at_once),
            (evt.EVT_C_STORE, self._on_store),
        ]
        tls = tls_context(settings, as_server=True) if settings.tls_cert else None
        try:
            server = self._ae.start_server((settings.host, settings.dicom_port), False, tls, handlers)
        except OSError as error:
            where = f"{settings.host}:{settings.dicom_port}"
            raise NoduleNetError(f"Cannot listen for DICOM on {where} ({error}).", "--dicom-port") from error
        assert server is not None
        self.port = server.server_address[1]

    def _acknowledge_at_once(self, event: Any) -> None:
        """A sender that delays small packets, as DCMTK may, waits for this at the start of every image."""
        if hasattr(socket, "TCP_QUICKACK") and event.assoc.dul.socket.socket:
            event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def _on_request(self, event: Any) -> None:
        request = event.assoc.requestor.primitive
        allowed = self.settings.allow
        title = request.calling_ae_title.strip()
        if allowed and title not in allowed and f"{title}@{event.assoc.requestor.address}" not in allowed:
            self.inbox.monitor.log("caller refused", address=event.assoc.requestor.address)
            event.assoc.acse.send_reject(_PERMANENT, _BY_USER, _UNKNOWN_CALLER)
            event.assoc.kill()
            return
        # In the sender's own order, since it may be unable to convert what it has.
        offered: dict[str, dict[str, None]] = {}
        for context in request.presentation_context_definition_list:
            readable = dict.fromkeys(syntax for syntax in context.transfer_syntax if syntax in TRANSFER_SYNTAXES)
            if readable and _is_taken(context.abstract_syntax):
                offered.setdefault(context.abstract_syntax, {}).update(readable)
        event.assoc.acceptor.supported_contexts = [build_context(kind, list(own)) for kind, own in offered.items()]

    def _on_store(self, event: Any) -> int:
        try:
            sender = f"{event.assoc.requestor.address} {event.assoc.requestor.port} {event.assoc.name}"
            self.inbox.add_instance(event.encoded_dataset(), event.request.AffectedSOPInstanceUID, sender)
        except NoduleNetError as error:
            self.inbox.monitor.log("image refused", reason=str(error))
            return OUT_OF_RESOURCES if isinstance(error, FullError) else CANNOT_UNDERSTAND
        return SUCCESS

    def stop(self) -> None:
        self._ae.shutdown()
