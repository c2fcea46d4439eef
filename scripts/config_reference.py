"""Prints docs/config.md from the settings' own descriptions: python scripts/config_reference.py > docs/config.md"""

import json
from itertools import groupby
from typing import Literal, get_args, get_origin

from nodulenet.io.config_file import config_keys

INTRODUCTION = """# Config keys

A config is YAML 1.2, and needs only the keys that differ from the defaults below.

- `base: other.yaml` inherits from another file.
- `KEY=VALUE` on the command line overrides a key: `train.steps=100`, `model.widths=[16,32,64]`.
- A path in a file is relative to that file; one on the command line, to the current folder.
- A misspelt key or a bad value stops the run at once.
- A file may have up to 1 MiB, 50 levels of nesting, and 100,000 values with its aliases spelt out.

This page is made by `scripts/config_reference.py`, from `nodulenet/core/config.py`."""

if __name__ == "__main__":
    print(INTRODUCTION)
    for section, keys in groupby(config_keys().items(), lambda item: item[0].rpartition(".")[0]):
        print(f"\n## {section or 'Top level'}\n\n| key | default | meaning |\n| --- | --- | --- |")
        for name, field in keys:
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            allowed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
            print(f"| `{name}` | `{json.dumps(field.default)}` | {field.description}{allowed} |")
