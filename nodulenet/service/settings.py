"""The node's settings, from flags or a YAML file. docs/pacs.md lists them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nodulenet.base.errors import UsageError
from nodulenet.core.config import Settings, Share
from nodulenet.io.config_file import read_yaml
from nodulenet.web.guard import is_loopback

AeTitle = Annotated[str, Field(pattern=r"^[!-\[\]-~][ -\[\]-~]{0,15}$")]
Port = Annotated[int, Field(ge=0, le=65535)]
DICOM_DESTINATION = re.compile(
    r"(?P<title>[!-?A-\[\]-~][ -?A-\[\]-~]{0,15})@\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d{1,5})"
)
_PATHS = ("output", "model", "tls_cert", "tls_key", "tls_ca")


class NodeSettings(Settings):
    version: Literal[1] = 1
    output: Path
    model: Path | None = None
    device: str = "auto"
    threshold: Share | None = None
    guideline: Literal["lung-rads", "fleischner"] | None = None
    identify: bool = False

    host: str = "127.0.0.1"
    port: Port = 8080
    token: str | None = None
    dicom_port: Port = 11112
    ae_title: AeTitle = "NODULENET"
    allow: tuple[str, ...] = ()  # AET, or AET@ADDRESS
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None

    send_to: tuple[str, ...] = ()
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

    @pydantic.model_validator(mode="after")
    def _is_safe(self) -> "NodeSettings":
        for destination in self.send_to:
            if not (DICOM_DESTINATION.fullmatch(destination) or re.match(r"https?://[^/]", destination)):
                raise ValueError(
                    f"'{destination}' is neither AET@HOST:PORT nor the http(s) address of a DICOMweb server"
                )
        if not is_loopback(self.host) and not (self.allow and self.token):
            raise ValueError(f"others can reach {self.host}, so it needs a token and a list of callers to allow")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        return self

    @property
    def state_folder(self) -> Path:
        return self.output / ".service"


def node_settings(file: Path | None, given: dict[str, Any]) -> NodeSettings:
    """What is `given` overrides the file, whose paths are relative to it."""
    stored = {str(key).replace("-", "_"): value for key, value in read_yaml(file).items()} if file else {}
    for key, value in stored.items():
        if file and key in _PATHS and value is not None:
            stored[key] = file.parent / Path(str(value)).expanduser()
        if key in ("send_to", "allow") and isinstance(value, str):
            stored[key] = [value]
    try:
        return NodeSettings.model_validate(stored | {key: value for key, value in given.items() if value is not None})
    except pydantic.ValidationError as error:
        problems = [
            ": ".join([*map(str, each["loc"][:1]), each["msg"].removeprefix("Value error, ")])
            for each in error.errors()
        ]
        raise UsageError(f"The node's settings: {'; '.join(problems)}.", "nodulenet serve --help") from error
