"""YAML 1.2, in which `030` is thirty, `1e3` a number and `off` a word."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError

from nodulenet.core.errors import UsageError

_LARGEST_BYTES = 2**20
_DEEPEST_NESTING = 50
_MOST_VALUES = 100_000  # with aliases spelt out
_QUOTED_CHARACTERS = 300


class _Constructor(SafeConstructor):
    """No setting is a date, so what looks like one stays text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 1000
    return yaml


def _check_limits(text: str, source: object) -> None:
    count = 0
    opened: list[tuple[str | None, int]] = []  # each collection's anchor, and the count before it
    sizes: dict[str | None, int] = {}
    for event in _yaml().parse(text):
        count += sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = _MOST_VALUES  # An alias inside its own anchor has no end.
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        if len(opened) > _DEEPEST_NESTING:
            raise UsageError(f"{source}: it is nested more than {_DEEPEST_NESTING} levels deep. Check its brackets.")
        if count > _MOST_VALUES:
            raise UsageError(f"{source}: it holds more than {_MOST_VALUES:,} values. Check its aliases.")


def parse_yaml(text: str, source: object) -> Any:
    """Raises a `UsageError` that names the `source`."""
    try:
        _check_limits(text, source)
        return _yaml().load(text)
    except MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(
            f"{source}{place}: this is not valid YAML: {str(error.problem)[:_QUOTED_CHARACTERS]}."
        ) from error
    except (YAMLError, ValueError, TypeError, KeyError) as error:  # The last three come from tags, as in `!!int x`.
        raise UsageError(f"{source}: this is not valid YAML: {' '.join(str(error).split())}") from error


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in one YAML file, as it is written: nothing is inherited or validated."""
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
        if len(content) > _LARGEST_BYTES:
            raise UsageError(f"{path}: it is larger than 1 MiB, so it cannot be a config. Check the path.")
        values = parse_yaml(content.decode("utf-8-sig"), path) or {}
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: this is not text in UTF-8. Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"{path}: the config cannot be read ({error.strerror}). Check the path.") from error
    if not isinstance(values, dict):
        raise UsageError(f"{path}: a config is a mapping of keys to values. The manual has examples.")
    return values


def yaml_text(values: object) -> str:
    """With the keys in their own order."""
    text = io.StringIO()
    _yaml().dump(values, text)
    return text.getvalue()
