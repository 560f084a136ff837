"""Build the site in _docs/ from the README, the manual, the reference and the notebooks, and check it.

python tools/build_docs.py [COMMAND THAT RUNS QUARTO]

Like `nbdev_docs`, it takes the notebooks through nbdev's processors into _proc/, and renders that with Quarto. Unlike
it, it adds the manual from docs/ and shows exported code as it stands, so no notebook has to be run.
"""

import functools
import graphlib
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import reference
import yaml
from bs4 import BeautifulSoup
from execnb.nbio import mk_cell, read_nb, write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from nbdev.processors import strip_ansi

ROOT = Path(__file__).resolve().parent.parent
STAGE, SITE = ROOT / "_proc", ROOT / "_docs"


def _stage_notebook(name: Path) -> None:
    notebook = read_nb(ROOT / name)
    title, introduction = re.split(r"\n\n(?!> )|\Z", notebook.cells[0].source, maxsplit=1)
    notebook.cells[:1] = [mk_cell(title, "markdown"), mk_cell(introduction, "markdown")]  # nbdev consumes the first
    for cell in notebook.cells:
        cell.source = re.sub(r"\A(# ?\|.*\n?)+", "", cell.source) if cell.cell_type == "code" else cell.source
    notebook.cells = [cell for cell in notebook.cells if cell.source]
    NBProcessor(nb=notebook, procs=[FrontmatterProc, strip_ansi]).process()
    (STAGE / name).parent.mkdir(parents=True, exist_ok=True)
    write_nb(notebook, STAGE / name)


def stage() -> None:
    """Put the site's sources into _proc/, in the repository's own layout, so that their links hold in both places."""
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(ROOT / "docs", STAGE / "docs", ignore=shutil.ignore_patterns("site"))
    shutil.copytree(ROOT / "docs" / "site", STAGE, dirs_exist_ok=True)
    shutil.copy(ROOT / "README.md", STAGE / "index.md")
    shutil.copy(ROOT / "CHANGELOG.md", STAGE)
    shutil.copytree(ROOT / "data_samples" / "licences", STAGE / "data_samples" / "licences")
    shutil.copy(ROOT / "data_samples" / "README.md", STAGE / "data_samples")
    for page in STAGE.glob("docs/**/*.md"):
        text = page.read_text("utf-8").replace("../README.md", "../index.md")
        page.write_text(reference.with_docstrings(text) if page.parent.name == "reference" else text, "utf-8")
    for path in (ROOT / "nbs").rglob("[!.]*.ipynb"):
        if ".ipynb_checkpoints" not in path.parts:
            _stage_notebook(path.relative_to(ROOT))
    settings = yaml.safe_load((STAGE / "_quarto.yml").read_text("utf-8"))
    listed = list[str]()
    settings["website"]["sidebar"] = _expanded(settings["website"]["sidebar"], listed)
    (STAGE / "_quarto.yml").write_text(yaml.safe_dump(settings, sort_keys=False), "utf-8")
    pages = {path.relative_to(STAGE).as_posix() for kind in ("md", "ipynb") for path in STAGE.rglob(f"*.{kind}")}
    if missing := sorted(pages - set(listed)):
        sys.exit(f"Not in the sidebar of docs/site/_quarto.yml: {', '.join(missing)}")


def _in_reading_order(pattern: str) -> list[str]:
    """The staged files that match, each notebook after those whose modules its own module imports."""
    needs = {}
    for path in sorted(filter(Path.is_file, STAGE.glob(pattern))):
        name = path.relative_to(STAGE)
        source = path.suffix == ".ipynb" and read_nb(ROOT / name).cells
        imports = next((cell.source for cell in source or () if re.match(r"# ?\| export", cell.source)), "")
        modules = re.findall(r"^from trainlab\.([\w.]+)", imports, re.MULTILINE)
        needs[name.as_posix()] = [f"nbs/{module.replace('.', '/')}.ipynb" for module in modules]
    within = {name: [one for one in own if one in needs] for name, own in needs.items()}
    return list(graphlib.TopologicalSorter(within).static_order())


def _expanded(entry: Any, listed: list[str]) -> Any:
    """Sidebars with each pattern replaced by the pages that no earlier entry has listed."""
    if isinstance(entry, dict):
        return entry | {"contents": _expanded(entry["contents"], listed)} if "contents" in entry else entry
    contents = []
    for one in entry:
        if isinstance(one, str):
            contents += (own := [name for name in _in_reading_order(one) if name not in listed])
            listed += own
        else:
            contents.append(_expanded(one, listed))
    return contents


@functools.cache
def _anchors_and_links(page: Path) -> tuple[set[str], set[str]]:
    soup = BeautifulSoup(page.read_text("utf-8"), "html.parser")
    links = {str(tag.get("href") or tag.get("src") or "") for tag in soup.find_all(["a", "img"])}
    return {str(tag["id"]) for tag in soup.find_all(id=True)}, links


def broken_links(site: Path) -> Iterator[str]:
    """Each link or picture in a site that leads to no file or no anchor. Other sites are not asked."""
    for page in sorted(site.rglob("*.html")):
        for link in map(urlsplit, sorted(_anchors_and_links(page)[1])):
            if link.scheme or link.netloc:
                continue
            target = (page.parent / unquote(link.path)).resolve() if link.path else page
            target = target / "index.html" if target.is_dir() else target
            anchor = unquote(link.fragment) if target.suffix == ".html" else ""
            if not target.is_file() or (anchor and anchor not in _anchors_and_links(target)[0]):
                yield f"{page.relative_to(site)} has a broken link: {link.geturl()}"


def main() -> None:
    if gaps := reference.gaps():
        sys.exit("\n".join(gaps))
    stage()
    subprocess.run([*(sys.argv[1:] or ["quarto"]), "render", "--no-execute"], cwd=STAGE, check=True)
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.move(STAGE / "_site", SITE)
    if broken := list(broken_links(SITE)):
        sys.exit("\n".join(broken))
    print(
        f"The site is {SITE.name}/index.html. Its search needs a server: python -m http.server --directory {SITE.name}"
    )


if __name__ == "__main__":
    main()
