"""Sending objects by C-STORE or STOW-RS. Each comes out as sent, refused for good, or to be tried again."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pydicom
from pydicom.errors import InvalidDicomError

from nodulenet.service.dicomweb import WebPeer
from nodulenet.service.dimse import DicomPeer, Receipt
from nodulenet.service.outbox import Delivered
from nodulenet.service.peers import PeerError, is_web
from nodulenet.service.settings import NodeSettings


def peer_at(address: str, settings: NodeSettings) -> DicomPeer | WebPeer:
    """Both kinds can `store`, `find` and `fetch`."""
    return WebPeer(address, settings) if is_web(address) else DicomPeer(address, settings)


def send(
    files: Sequence[Path], destination: str, settings: NodeSettings, may_send: Callable[[], bool]
) -> Iterator[Receipt]:
    """One for each file in turn, until `may_send` says that they are no longer true."""
    try:
        datasets = [pydicom.dcmread(file) for file in files]
    except (OSError, InvalidDicomError):
        yield from [Receipt(Delivered.REFUSED, "the node's own copy is lost; retry to make it again")] * len(files)
        return
    done = 0
    try:
        while done < len(files):  # A peer may hang up on one kind of object. The rest then get a new connection.
            before = done
            for receipt in peer_at(destination, settings).store(datasets[done:], may_send):
                done += 1
                yield receipt
            if done == before:
                return
    except (PeerError, OSError, RuntimeError, ValueError) as error:
        reason = str(error) if isinstance(error, PeerError) else f"it cannot be reached ({type(error).__name__})"
        yield from [Receipt(Delivered.PENDING, reason)] * (len(files) - done)
