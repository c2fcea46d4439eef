"""The templates in `page/`. Whatever is put into one is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_PAGES = Environment(loader=PackageLoader("nodulenet.reporting", "page"), autoescape=True, undefined=StrictUndefined)


def render(template: str, **values: Any) -> str:
    return _PAGES.get_template(template).render(values)
