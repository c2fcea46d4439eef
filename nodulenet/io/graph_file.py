"""Reading a network's JSON graph."""

import json
from pathlib import Path
from typing import Any

from nodulenet.core.config import Config, is_import_path
from nodulenet.core.errors import UsageError


def read_graph(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Whether it is a valid network is not checked here."""
    try:
        graph = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: the graph cannot be read ({error}). Give a JSON file.") from error
    if not isinstance(graph, dict):
        raise UsageError(f"{path}: a graph is an object with nodes, edges, inputs and outputs.")
    return graph


def with_graph_inlined(config: Config) -> Config:
    """Puts the backbone's graph in place of its file name, so that runs and models do not depend on that file."""
    backbone = config.model.backbone
    if not isinstance(backbone, str) or backbone == "unet" or is_import_path(backbone):
        return config
    model = config.model.model_copy(update={"backbone": read_graph(Path(backbone))})
    return config.model_copy(update={"model": model})
