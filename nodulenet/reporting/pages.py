"""The templates in `page/`. Whatever is put into one is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nodulenet.core.nodule import ATTRIBUTES
from nodulenet.core.words import counted, signed

_PAGES = Environment(
    loader=PackageLoader("nodulenet.reporting", "page"), autoescape=True, undefined=StrictUndefined, auto_reload=False
)
_PAGES.globals.update(signed=signed, counted=counted, attributes=ATTRIBUTES)


def render(template: str, **values: Any) -> str:
    """The page's text."""
    return _PAGES.get_template(template).render(values)
