import ast

from support.paths import ROOT

# A module imports only from itself and from those before it.
LAYERS = [
    *("errors", "files", "allocator", "terminal", "scan", "findings", "config", "phantom", "ops", "ranks", "model"),
    *("pipeline", "io", "inference", "evaluation", "reporting", "training", "export", "diagnostics", "batch", "cli"),
    "__main__",
]
TENSORS_ONLY = {"ops": {"ops"}, "model": {"ops", "model", "config", "errors", "findings"}}
TENSORS_ONLY["pipeline"] = TENSORS_ONLY["model"] | {"pipeline"}


def imports():
    for path in (ROOT / "nodulenet").rglob("*.py"):
        layer = path.relative_to(ROOT / "nodulenet").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if layer != "__init__" else ():
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for parts in ((prefix + alias.name).split(".") for alias in node.names):
                    if parts[0] == "nodulenet" and parts[1] != "__version__":
                        yield path.name, layer, parts[1]


def test_imports_run_one_way():
    found = list(imports())
    assert len(found) > 100
    assert [edge for edge in found if LAYERS.index(edge[2]) > LAYERS.index(edge[1])] == []
    assert [edge for edge in found if edge[2] not in TENSORS_ONLY.get(edge[1], LAYERS)] == []
