"""A real JupyterLab on loopback and a real Chromium, for the browser tests and the dashboard's benchmark."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE = int(os.environ.get("TRAINLAB_BROWSER_SECONDS", "180"))  # for any one wait; a loaded machine is slow
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
expect.set_options(timeout=1000 * PATIENCE)


def until(condition, pause=time.sleep):
    """The first true value of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        pause(0.05)
    return value


@contextmanager
def chromium():
    """A browser."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def jupyterlab(folder: Path):
    """Serve `folder`, and give a function from a notebook's name to its address."""
    home, token = folder / ".jupyter", secrets.token_hex(16)
    for name, settings in _SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    places = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    environment = os.environ | {name: str(home / place) for name, place in places.items()}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    environment.pop("IN_TEST", None)
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        f"--IdentityProvider.token={token}",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with (home / "server.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)

    def port():
        assert server.poll() is None, (home / "server.log").read_text()
        try:
            return json.loads((home / "runtime" / f"jpserver-{server.pid}.json").read_text())["port"]
        except (OSError, ValueError):
            return None

    try:
        address = f"http://127.0.0.1:{until(port)}"
        yield lambda name: f"{address}/lab/tree/{name}?token={token}&reset"
    finally:
        server.terminate()  # which shuts its kernels down
        server.wait(PATIENCE)


def write_notebook(path: Path, *sources: str):
    """A notebook of code cells."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "python3", "language": "python"}}
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)


class Notebook:
    """A notebook that is open in a page of laptop size."""

    def __init__(self, browser, address, **options):
        self.page = browser.new_page(**{"viewport": {"width": 1366, "height": 768}} | options)
        self.page.set_default_timeout(1000 * PATIENCE)
        self.page.goto(address)
        self.ready()

    def ready(self):
        """Wait for the kernel."""
        status = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
        self.page.wait_for_function(f"{status} === 'idle'")

    def command(self, name):
        """Do one of JupyterLab's commands, and wait for it."""
        self.page.evaluate("name => jupyterapp.commands.execute(name).then(() => {})", name)

    def cell(self, containing):
        """The first code cell with this in its source."""
        return self.page.locator(".jp-CodeCell").filter(has=self.page.locator(".jp-Editor", has_text=containing)).first

    def run(self, containing, wait=True):
        """Run the first code cell with this in its source, and give it."""
        index = self.page.evaluate(
            """([text, wait]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const holds = ({model}) => model.type === "code" && model.sharedModel.source.includes(text);
                const index = notebook.activeCellIndex = notebook.widgets.findIndex(holds);
                const done = jupyterapp.commands.execute("notebook:run-cell").then(() => index);
                return wait ? done : index;
            }""",
            [containing, wait],
        )
        assert index >= 0, f"no cell holds {containing}"
        cell = self.page.locator(".jp-Notebook .jp-Cell").nth(index)
        assert "Traceback" not in (said := "".join(cell.locator(".jp-RenderedText").all_inner_texts())), said
        cell.scroll_into_view_if_needed()
        return cell
