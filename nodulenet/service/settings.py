"""The node's settings, from flags or a YAML file. docs/node.md lists them."""

import os
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import pydantic
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nodulenet.core.config import Settings, Share
from nodulenet.core.errors import UsageError
from nodulenet.io.yaml_text import read_yaml
from nodulenet.review.web.guard import is_loopback
from nodulenet.service.peers import checked_address, is_web, shown, tls_context
from nodulenet.service.series_rules import SeriesRule

AeTitle = Annotated[str, Field(pattern=r"^[!-\[\]-~][ -\[\]-~]{0,15}$")]
Port = Annotated[int, Field(ge=0, le=65535)]
PeerAddress = Annotated[str, AfterValidator(checked_address)]
ObjectKind = Literal["seg", "sr", "pictures", "presentation", "pdf", "rtstruct"]
_PATHS = ("output", "model", "tls_cert", "tls_key", "tls_ca", "send_token_file")
_TOKEN_VARIABLE = "NODULENET_SEND_TOKEN"


class Credential(Settings):
    """How the node signs in to one DICOMweb peer."""

    token_file: Path | None = None  # It holds a bearer token, and is read each time, since such tokens are renewed.
    allow_http: bool = False  # Send the token, or the address's password, to another computer unencrypted.


class NodeSettings(Settings):
    """The keys of the YAML file."""

    version: Literal[1] = 1
    output: Path
    model: Path | None = None
    device: str = "auto"
    threshold: Share | None = None
    guideline: Literal["lung-rads", "fleischner"] | None = None
    grading_threshold: Share | None = None
    identify: bool = False
    series: tuple[SeriesRule, ...] = ()

    host: str = "127.0.0.1"
    port: Port = 8080
    token: str | None = None
    no_token: bool = False
    dicom_port: Port = 11112
    ae_title: AeTitle = "NODULENET"
    allow: tuple[str, ...] = ()  # AET, or AET@ADDRESS
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None

    send_to: tuple[PeerAddress, ...] = ()
    objects: tuple[ObjectKind, ...] = ("seg", "sr", "pictures")
    credentials: dict[str, Credential] = {}  # noqa: RUF012
    send_token_file: Path | None = None  # for the first DICOMweb server alone
    priors_from: PeerAddress | None = None
    max_priors: PositiveInt = 2
    send_tls: bool = False
    hold_for_review: bool = False
    settle: NonNegativeFloat = 10.0
    keep_days: NonNegativeFloat = 400.0

    max_upload_mb: PositiveFloat = 2048
    max_associations: PositiveInt = 8
    max_queued: PositiveInt = 500
    min_free_mb: NonNegativeFloat = 500
    max_tries: PositiveInt = 3
    max_seconds: PositiveFloat = 600
    timeout_seconds: PositiveFloat = 30
    broken_transfer_seconds: NonNegativeFloat = 600

    @pydantic.model_validator(mode="after")
    def _is_safe(self) -> "NodeSettings":
        if "sr" not in self.objects:
            raise ValueError("objects must include sr, because the report names the result that it replaces")
        if not is_loopback(self.host) and not self.allow:
            raise ValueError(f"others can reach {self.host}, so it needs a list of callers to allow")
        for address in self.credentials.keys() - set(map(shown, self._web_peers)):
            raise ValueError(f"credentials names {shown(address)}, which is in neither send_to nor priors_from")
        for address in self._web_peers:
            self._check_credential(address)
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        return self

    @property
    def _web_peers(self) -> list[str]:
        return [address for address in (*self.send_to, self.priors_from) if address and is_web(address)]

    def _credential_of(self, address: str) -> Credential:
        return self.credentials.get(shown(address), Credential())

    def _check_credential(self, address: str) -> None:
        url = urlsplit(address)
        try:
            has_secret = bool(url.username or self.bearer_token(address))
        except OSError as error:
            raise ValueError(f"{error.filename} cannot be read") from error
        is_exposed = url.scheme == "http" and not is_loopback(url.hostname or "")
        if has_secret and is_exposed and not self._credential_of(address).allow_http:
            raise ValueError(
                f"a credential would go to {shown(address)} unencrypted. "
                "Use https, or set allow_http for that address under credentials"
            )

    @property
    def state_folder(self) -> Path:
        """It holds the queue, the images and what is to be sent."""
        return self.output / ".service"

    @property
    def max_upload_bytes(self) -> float:
        """Of one upload, and of one DICOM object."""
        return self.max_upload_mb * 1e6

    def tls(self, as_server: bool) -> ssl.SSLContext:
        """With the node's certificate and authority."""
        return tls_context(self.tls_cert, self.tls_key, self.tls_ca, as_server)

    def bearer_token(self, address: str) -> str:
        """That DICOMweb peer's own. `send_token_file` and its variable are for the first server that is named."""
        servers = [urlsplit(shown(each))[:2] for each in self._web_peers]
        is_first = servers[:1] == [urlsplit(shown(address))[:2]]
        if file := self._credential_of(address).token_file or (is_first and self.send_token_file):
            return file.read_text(encoding="utf-8-sig").strip()
        return os.environ.get(_TOKEN_VARIABLE, "").strip() if is_first else ""


def node_settings(file: Path | None, given: dict[str, Any]) -> NodeSettings:
    """What is `given` overrides the file, whose paths are relative to it."""
    written = read_yaml(file) if file else {}
    stored = {str(key).replace("-", "_"): value for key, value in written.items() if value is not None}
    for key, value in stored.items():
        if file and key in _PATHS:
            stored[key] = file.parent / Path(str(value)).expanduser()
        if key in ("send_to", "allow") and isinstance(value, str):
            stored[key] = [value]
        if key in ("ae_title", "token") and isinstance(value, int | float):
            raise UsageError(f"{file}: {key} reads as a number, which may have lost digits. Put it in quotes.")
        if key == "objects" and isinstance(value, str):
            stored[key] = value.replace(",", " ").split()
        if file and key == "credentials" and isinstance(value, dict):
            for own in (each for each in value.values() if isinstance(each, dict) and each.get("token_file")):
                own["token_file"] = file.parent / Path(str(own["token_file"])).expanduser()
        if key == "series" and isinstance(value, dict):
            stored[key] = [value]
    try:
        return NodeSettings.model_validate(stored | {key: value for key, value in given.items() if value is not None})
    except pydantic.ValidationError as error:
        problems = [
            ": ".join([*map(str, each["loc"][:1]), each["msg"].removeprefix("Value error, ")])
            for each in error.errors()
        ]
        raise UsageError(f"The node's settings: {'; '.join(problems)}.", "nodulenet serve --help") from error
