"""Reading a YAML config: inheritance through `base`, `key=value` overrides, and errors that name the key."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from nodulenet.core.config import CONFIG_VERSION, Config, is_import_path
from nodulenet.core.errors import UsageError
from nodulenet.core.files import StrPath, write_text
from nodulenet.core.migration import with_current_keys
from nodulenet.io.yaml_text import parse_yaml, read_yaml, yaml_text

_PATH_KEYS = {
    "data": ("root", "annotations", "excluded", "rejected", "cases", "datalist", "cache"),
    "model": ("backbone",),
    "train": ("init_from", "segmenters"),
}
_NOT_PATHS = ("unet", "bundled")
_KEY_DEPTH = 2  # a section, and a key in it


def _anchor_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    for section, keys in _PATH_KEYS.items():
        if not isinstance(values.get(section), dict):
            continue
        for key in keys:
            value = values[section].get(key)
            if isinstance(value, str | int) and value not in _NOT_PATHS and not is_import_path(value):
                values[section][key] = str((folder / Path(str(value)).expanduser()).resolve())
    return values


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        is_section = key in Config.model_fields and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = base[key] | value if is_section else value
    return merged


def _read(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in children:
        raise UsageError(f"{path}: this config inherits from itself. Remove a `base`.")
    values = with_current_keys(read_yaml(path))
    base = values.pop("base", None)
    inherited = _read(path.parent / str(base), (*children, path.resolve())) if base else {}
    return _merge(inherited, _anchor_paths(values, path.parent))


def _override(assignment: str) -> dict[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise UsageError(f"'{assignment}' is not an override. Write KEY=VALUE, such as train.steps=100.")
    section, _, name = key.partition(".")
    is_path = name in _PATH_KEYS.get(section, ()) and text != "null" and not text.startswith("{")
    value = (
        text if is_path or (key in ("credit", "data.labels") and text != "null") else parse_yaml(text, assignment[:80])
    )
    change = {section: {name: value}} if name else {section: value}
    return _anchor_paths(with_current_keys(change), Path.cwd())


def config_keys() -> dict[str, pydantic.fields.FieldInfo]:
    """Every key, by its dotted name."""
    keys: dict[str, pydantic.fields.FieldInfo] = {}
    for name, field in Config.model_fields.items():
        inner = getattr(field.annotation, "model_fields", None)
        if inner:
            keys.update({f"{name}.{key}": value for key, value in inner.items()})
        else:
            keys[name] = field
    return keys


def _likely_key(key: str, last_part: object) -> str:
    """The key of that name in another section, or else the one that is spelt most like it."""
    names = [*config_keys(), *Config.model_fields, "base"]
    for name in names:
        if name.split(".")[-1] == last_part:
            return name
    return difflib.get_close_matches(key, names, n=1, cutoff=0)[0]


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"][:_KEY_DEPTH]))
    if problem["type"] == "extra_forbidden":
        return f"there is no key '{key}'; did you mean '{_likely_key(key, problem['loc'][-1])}'?"
    given = "" if isinstance(problem["input"], dict) else f" is {problem['input']!r}"
    return f"'{key}'{given}: {problem['msg']}."


def load_config(path: StrPath, overrides: Sequence[str] = ()) -> Config:
    """Reads a training config, with the files that it inherits from.

    Args:
        path: A YAML file. Paths in it are relative to it.
        overrides: Such as `"train.steps=100"`. Paths in these are relative to the current folder.

    Returns:
        The validated config. Raises `UsageError`, which names the key, if it is not valid.
    """
    values = _read(Path(path))
    for assignment in overrides:
        values = _merge(values, _override(assignment))
    if isinstance(values.get("version"), int) and values["version"] > CONFIG_VERSION:
        raise UsageError(f"{path}: the config has the newer format {values['version']}. Upgrade nodulenet.")
    try:
        return Config.model_validate(values)
    except pydantic.ValidationError as error:
        source = f"{path}, with its overrides" if overrides else path
        explanations = dict.fromkeys(_explain(problem) for problem in error.errors())
        raise UsageError(f"{source}: {' '.join(explanations)}") from error


def save_config(path: StrPath, config: Config) -> None:
    """Writes every key, defaults too, with the format's version."""
    values = config.model_dump(mode="json") | {"version": CONFIG_VERSION}
    write_text(path, yaml_text(values))
