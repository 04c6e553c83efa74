"""For MkDocs: makes the README the first page, adds the notebooks and examples, and fences doctests."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    notebooks = sorted((ROOT / "notebooks").glob("*.ipynb"))
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](").replace("](notebooks/)", "](#notebooks)")
    listed = "".join(f"- [{path.stem}](notebooks/{path.name})\n" for path in notebooks)
    files.append(File.generated(config, "index.md", content=f"{readme}\n## Notebooks\n\n{listed}"))
    for path in (*notebooks, *(ROOT / "examples").glob("*.py")):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path), inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./(?=(\.\./)*(notebooks|examples)/)", "](", markdown)


class FencedExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
