"""Run a node that takes scans from a PACS, and sends the results back."""

import threading
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.cli.review import add_address_arguments, check_extra


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o", "--output", type=Path, metavar="DIR", help="the results folder, which also holds the queue and the images"
    )
    add("--config", type=Path, metavar="YAML", help="a file with these settings and more; docs/node.md lists them")
    add_address_arguments(parser)
    add("--model", type=Path, metavar="FILE", help="a model file (default: the bundled model)")
    add("--dicom-port", type=int, metavar="N", help="the port for DICOM (default: 11112)")
    add("--ae-title", metavar="AET", help="the node's AE title (default: NODULENET)")
    add(
        "--allow",
        action="append",
        metavar="AET[@ADDRESS]",
        help="a caller that may send; repeat it for several, and give it whenever --host is not loopback",
    )
    add(
        "--send-to",
        action="append",
        metavar="AET@HOST:PORT",
        help="a destination for the results, or a DICOMweb address; repeat it for several",
    )
    add(
        "--objects",
        type=lambda text: text.split(","),
        metavar="LIST",
        help="the objects to send, from seg, sr, pictures, presentation, pdf, rtstruct (default: seg,sr,pictures)",
    )
    add(
        "--priors-from",
        metavar="AET@HOST:PORT",
        help="an archive from which to fetch earlier chest CTs, or a DICOMweb address",
    )
    add(
        "--settle",
        type=float,
        metavar="SECONDS",
        help="how long to wait for more images before processing a study (default: 10)",
    )
    add(
        "--hold-for-review",
        action="store_true",
        default=None,
        help="send a result only after a reader has signed it off",
    )
    add(
        "--release-held",
        action="store_true",
        help="send the results that are held for review, even if they are not signed off",
    )
    add("--send-backlog", action="store_true", help="send the stored results to new destinations too")
    add("--keep-days", type=float, metavar="N", help="how many days to keep images (default: 400)")
    add(
        "--guideline",
        choices=("lung-rads", "fleischner"),
        help="assign each nodule and each scan a category by this guideline",
    )
    add("--threshold", type=float, metavar="P", help="the lowest probability to report (default: the model's)")
    add(
        "--grading-threshold",
        type=float,
        metavar="P",
        help="the lowest probability that gets a guideline category and a Brock risk (default: the model's)",
    )
    add("--device", metavar="D", help="auto, cpu, cuda or cuda:N (default: auto)")
    add(
        "--identify",
        action="store_true",
        default=None,
        help="show the patient's name and id in the worklist and the reports",
    )
    add("--tls-cert", type=Path, metavar="PEM", help="a certificate, which turns on TLS for both ports")
    add("--tls-key", type=Path, metavar="PEM", help="the certificate's private key")


def run(args: Namespace) -> None:
    check_extra("pynetdicom", "prometheus_client", "highdicom", "dicomweb_client", "python_multipart")

    from nodulenet.review.web.server import Address, Server, stop_on_signals
    from nodulenet.service.node import Node
    from nodulenet.service.routes import node_app
    from nodulenet.service.settings import NodeSettings, node_settings

    given = {key: value for key, value in vars(args).items() if key in NodeSettings.model_fields}
    settings = node_settings(args.config, given)
    address = Address(
        settings.host, settings.port, settings.token, settings.no_token, settings.tls_cert, settings.tls_key
    )
    stopping = threading.Event()
    stop_on_signals(stopping)
    with Node.running(settings, stopping, args.release_held, args.send_backlog) as node:
        assert node.listener is not None
        server = Server(node_app(node), address)
        node.monitor.log("listening", url=server.url, dicom_port=node.listener.port, ae_title=settings.ae_title)
        server.run(stopping)
    node.monitor.log("stopped")
