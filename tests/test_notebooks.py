"""What every notebook and module owes its reader, and the checks that the site's build makes."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tools"))

import build_docs  # noqa: E402
import outputs  # noqa: E402
import reference  # noqa: E402

NOTEBOOKS = {
    path: json.loads(path.read_text("utf-8"))["cells"]
    for path in outputs.notebooks(("**/*",))
    if ".ipynb_checkpoints" not in path.parts
}


def text_of(cells, kind):
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == kind)


def stored(cells):
    return [output for cell in cells for output in cell.get("outputs", ())]


def test_each_notebook_has_a_title_and_headings():
    texts = {path: text_of(cells, "markdown") for path, cells in NOTEBOOKS.items()}
    assert [path for path, text in texts.items() if not (text.startswith("# ") and "\n## " in text)] == []


def test_each_module_has_a_docstring():
    modules = [path for path in (ROOT / "trainlab").rglob("*.py") if path.name != "_modidx.py"]
    assert [path for path in modules if not ast.get_docstring(ast.parse(path.read_text("utf-8")))] == []


def test_outputs_are_kept_where_make_outputs_remakes_them():
    assert {path for path, cells in NOTEBOOKS.items() if stored(cells)} == set(outputs.notebooks())


def test_outputs_are_small_and_need_no_script_and_name_no_machine():
    assert sum(len(json.dumps(stored(cells))) for cells in NOTEBOOKS.values()) < 15_000_000
    for path, cells in NOTEBOOKS.items():
        for output in stored(cells):
            data = output.get("data", {"text/plain": output.get("text")})
            assert data.keys() <= {"text/plain", "text/html", "text/markdown", "image/png", "image/jpeg"}, path
            words = re.sub(
                r'src="data:[^"]*"', "", "".join("".join(data[kind]) for kind in data if kind.startswith("text/"))
            )
            assert not re.search(r"<script|(?<![\w.])/(tmp|home|root|work|usr|Users|var)/", words), (path, words[:300])


def test_the_reference_has_no_gaps():
    assert reference.gaps() == []


def test_a_parameter_with_no_help_is_a_gap():
    def scaled(samples, gain):
        """Louder.

        Args:
            samples: The sound.
        """

    assert [gap.split(": ")[1] for gap in reference.gaps_in("tl.scaled", scaled)] == ["tl.scaled does not explain gain"]


@pytest.mark.parametrize(
    ("link", "broken"),
    [("b.html#there", False), ("https://example.org", False), ("b.html#gone", True), ("c.html", True)],
)
def test_broken_links_are_found(tmp_path, link, broken):
    (tmp_path / "a.html").write_text(f'<a href="{link}">on</a>')
    (tmp_path / "b.html").write_text('<h2 id="there">There</h2>')
    assert bool(list(build_docs.broken_links(tmp_path))) == broken
