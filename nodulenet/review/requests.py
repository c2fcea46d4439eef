"""What a reader asks for. `acts.py` turns it into an event of the log."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from nodulenet.core.nodule import Point
from nodulenet.reporting.results.decision_log import FindingAction

_NOT_TEXT = re.compile(r"[\ud800-\udfff\x00-\x08\x0e-\x1f\x7f]")
_MOST_POINTS = 5000
_LARGEST_MM = 200


def _as_text(value: Any) -> Any:
    """Half a surrogate pair or a control character can be written to no table or DICOM object."""
    return _NOT_TEXT.sub("", value) if isinstance(value, str) else value


def as_name(value: Any) -> Any:
    """On one line."""
    return " ".join(_as_text(value).split()) if isinstance(value, str) else value


class Decision(BaseModel):
    """One act of a reader. Points are LPS millimetres."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    action: FindingAction | Literal["match", "fully read", "undo", "redo", "move"]
    who: Annotated[str, BeforeValidator(as_name)] = Field("", max_length=200)
    id: str = Field("", description="The finding's id, or the `request` that added it.")
    text: Annotated[str, BeforeValidator(_as_text)] = Field(
        "",
        max_length=5000,
        description="The type, calcification or comment; the scan's new path; or the earlier finding's id, or none.",
    )
    point: Point | None = Field(None, description="Where to add or outline a nodule; the side that a cut keeps.")
    is_read: bool = True
    reference: str | None = Field(None, description="Of the scan that the reader saw.")
    target: int | None = Field(None, description="The number of the decision to undo or redo.")
    points: list[Point] = Field([], max_length=_MOST_POINTS, description="A stroke, or the ends of a cut's line.")
    axis: int | None = Field(None, ge=0, le=2, description="Across the plane that was drawn in. A ball has none.")
    diameter_mm: float | None = Field(None, gt=0, le=_LARGEST_MM, description="Of the brush, or of an outline's bound.")
    is_sure: bool = Field(False, description="Store the outline although it needs confirming.")
    is_ball: bool = Field(False, description="Add or outline a ball of `diameter_mm`, without asking the model.")
    seen: int | None = Field(None, description="The scan's `events` as last seen. It is refused if they clash with it.")
    basis: str | None = Field(None, description="The scan's `basis` as last seen. A sign-off is refused on another.")
    session: str = Field("", max_length=100, description="Of one tab. It undoes only its own decisions.")
    request: str = Field("", max_length=100, description="A name for this act, so that sending it again adds nothing.")
