"""MkDocs hooks. The pages link to files outside docs/, which works in the repository; these put them in the site."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LINKED = ("CHANGELOG.md", "CITATION.cff", "examples/*.*", "configs/*.*")


def on_files(files, config):
    for path in (path for pattern in LINKED for path in ROOT.glob(pattern)):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../", "](").replace("](docs/", "](")
