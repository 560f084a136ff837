"""Run the notebooks that keep their outputs, and store those so that they can be read in a repository browser.

python tools/outputs.py [NOTEBOOK ...]

Widgets and plotly figures need scripts, which a repository browser does not run. Chromium takes a picture of each.
"""

import argparse
import base64
import io
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from plotly.offline import get_plotlyjs
from traitlets.config import Config

ROOT = Path(__file__).resolve().parent.parent
FOR_READERS = ("tutorials/*", "index")
KEPT = (
    *FOR_READERS,
    *("distributed", "state/*", "loop/*", "loop/objective/*", "evaluation/*"),
    "metrics/*",
    *(f"hunt/guard/{name}" for name in ("detectors", "diagnosis", "plugin", "health", "policies", "trace", "watched")),
    *(f"ui/{name}" for name in ("listening", "media", "player", "previews", "samples")),
    *(f"ui/{name}" for name in ("curves", "dashboard", "incidents", "suspects")),
    *(f"recipes/denoise/{name}" for name in ("demucs", "denoiser", "losses", "spectral")),
    "recipes/*/model*",
    "recipes/*/networks",
    "audio/spectra",
)
_PLOTLY, _WIDTH, _MOST_CLIPS = "application/vnd.plotly.v1+json", 860, 3
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_CLIP = re.compile(r'<div class="tl-heading">([^<]*)</div><img[^>]*>(<audio .*?</audio>)')


def notebooks(patterns: tuple[str, ...] = KEPT) -> list[Path]:
    """The notebooks that match, the slowest kinds first."""
    return [path for pattern in patterns for path in sorted((ROOT / "nbs").glob(f"{pattern}.ipynb"))]


def _without_paths(text: str, scratch: Path) -> str:
    text = re.sub(rf"{re.escape(str(scratch))}/ipykernel_\d+/\d+\.py", "<cell>", text)
    text = re.sub(rf"{re.escape(str(scratch))}(/work|/tmp\w{{8}})?(/|\b)", lambda found: "" if found[2] else ".", text)
    text = re.sub(rf"{re.escape(sys.prefix)}/lib/python[\d.]+/site-packages/", "", text)
    return text.replace(f"{ROOT}/", "").replace(str(Path.home()), "~")


def _show(page: Page, html: str) -> None:
    """Replace the page's body alone, since plotly keeps its styles in the head."""
    page.evaluate("html => { document.body.innerHTML = html }", html)
    page.evaluate("Promise.all([...document.images].map(image => image.decode())).then(() => 0)")


def _picture(page: Page) -> dict[str, str]:
    image, file = Image.open(io.BytesIO(page.locator("#shown").screenshot())).convert("RGB"), io.BytesIO()
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "PNG", optimize=True)
    return {"image/png": base64.b64encode(file.getvalue()).decode()}


def _stills(page: Page, data: dict[str, Any]) -> list[dict[str, str]]:
    """What stands for one rich output: itself, or a picture and a few clips, or nothing for a bare widget."""
    html = data.get("text/html", "")
    if figure := data.get(_PLOTLY):
        _show(page, f'<div id="shown" style="width: {_WIDTH - 100}px"></div>')
        if not page.evaluate("'Plotly' in window"):
            page.add_script_tag(content=get_plotlyjs())
        layout = {"height": 320, "margin": {"t": 45, "b": 45, "l": 60, "r": 20}} | figure["layout"]
        page.evaluate(
            "([data, layout]) => Plotly.newPlot('shown', data, layout).then(() => 0)", [figure["data"], layout]
        )
        return [_picture(page)]
    if 'class="tl' in html:
        _show(page, f'<style>audio {{display: none !important}}</style><div id="shown">{html}</div>')
        if not (page.locator("#shown").bounding_box() or {}).get("height"):
            return []
        clips = "".join(
            f"<figure>{sound}<figcaption>{role}</figcaption></figure>"
            for role, sound in _CLIP.findall(html)[:_MOST_CLIPS]
        )
        return [_picture(page), *([{"text/html": f'<div class="clips">{clips}</div>'}] if clips else [])]
    return [] if any("widget" in kind for kind in data) or "<script" in html else [data]


def _kept(outputs: list[Any], page: Page, scratch: Path) -> list[Any]:
    kept = []
    for output in outputs:
        if output.output_type == "stream":
            text = _without_paths(_COLOUR.sub("", output.text), scratch)
            kept += [nbformat.v4.new_output("stream", name=output.name, text=text)] if text.strip() else []
        else:
            data = {
                kind: _without_paths(value, scratch) if kind.startswith("text/") else value
                for kind, value in output.data.items()
            }
            kept += [nbformat.v4.new_output("display_data", still) for still in _stills(page, data)]
    return kept


def remake(path: Path) -> str | None:
    """Run a notebook in a new kernel and store its outputs. Gives the error if a cell fails."""
    notebook, in_full = nbformat.read(path, nbformat.NO_CONVERT), path in notebooks(FOR_READERS)
    metadata = notebook.metadata.copy()
    with tempfile.TemporaryDirectory() as name:
        (work := Path(name, "work")).mkdir()
        settings = {"TMPDIR": name, "OMP_NUM_THREADS": "1", "PLOTLY_RENDERER": "plotly_mimetype", "TQDM_DISABLE": "1"}
        config = Config(KernelManager={"transport": "ipc", "ip": f"{name}/kernel"})
        client = NotebookClient(
            notebook, config=config, coalesce_streams=True, store_widget_state=False, record_timing=False
        )
        try:
            environment = os.environ | settings | ({} if in_full else {"IN_TEST": "1"})
            client.execute(cwd=work if in_full else path.parent, env=environment)
        except CellExecutionError as error:
            return f"{path}:\n{_COLOUR.sub('', str(error))}"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        page = browser.new_page(viewport={"width": _WIDTH, "height": 600})
        page.set_content("<!doctype html>")
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.update(outputs=_kept(cell.outputs, page, Path(name)), execution_count=None)
    notebook.metadata = metadata
    nbformat.write(notebook, path)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all that keep their outputs")
    paths = [path.resolve() for path in parser.parse_args().notebooks] or notebooks()
    with ProcessPoolExecutor(2) as pool:
        sys.exit("\n".join(filter(None, pool.map(remake, paths))) or 0)


if __name__ == "__main__":
    main()
