"""Run the Python examples of pages of the manual: python tests/doc_examples.py PAGE ...

A page's blocks run in order, in one namespace, in an empty folder of a process of their own. A block whose first line
is a comment with a file's name, such as `# mine.py`, is written to that file for later blocks to use. What a page takes
for granted, such as a model or a folder of recordings, comes from tests/doc_settings/PAGE.py, which runs first. If it
defines a function `afterwards`, that runs last, to check what the examples made.
"""

import os
import re
import sys
import tempfile
import traceback
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from forking import in_child, processes

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = ROOT / "tests" / "doc_settings"


def blocks(page, language="python"):
    """Each block of code in a page, as the number of its first line and its text."""
    text = page.read_text("utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [(text.count("\n", 0, one.start(1)) + 1, one[1]) for one in found]


def _run(page):
    module = sys.modules["example"] = types.ModuleType("example")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"], os.environ["HF_HOME"] = folder, _hub_home()
        sys.path[:0] = [folder, str(ROOT / "tests")]
        setting = (SETTINGS / page.relative_to(ROOT / "docs" if page.parent != ROOT else ROOT)).with_suffix(".py")
        try:
            if setting.exists():
                exec(compile(setting.read_text("utf-8"), setting, "exec"), vars(module))
            for line, code in blocks(page):
                compiled = compile("\n" * (line - 1) + code, page, "exec")
                if named := re.match(r"# (\w+\.py)\n", code):
                    Path(named[1]).write_text(code, "utf-8")
                else:
                    exec(compiled, vars(module))
            if afterwards := vars(module).get("afterwards"):
                afterwards()
        except BaseException:
            return traceback.format_exc()
        finally:
            if kernel := sys.modules.get("trainlab.trainer.steering.kernel"):
                kernel.stop_all()


def _hub_home():
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    return os.environ.get("HF_HOME", str(cache / "huggingface"))


def failure(page):
    """The traceback of a page's first example that fails, or None."""
    with ProcessPoolExecutor(1, processes) as pool:
        return pool.submit(in_child, _run, [page], {}).result()


if __name__ == "__main__":
    sys.exit("\n".join(filter(None, (failure(Path(name).resolve()) for name in sys.argv[1:]))) or 0)
