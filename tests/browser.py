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

    def reload(self):
        """Save the notebook, and load the page again."""
        self.command("docmanager:save")
        self.page.reload()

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
        cell = self.page.locator(f".jp-Notebook:visible .jp-Cell[data-windowed-list-index='{index}']")
        assert "Traceback" not in (said := "".join(cell.locator(".jp-RenderedText").all_inner_texts())), said
        cell.scroll_into_view_if_needed()
        return cell


class Panel:
    """A dashboard, as its user meets it."""

    def __init__(self, cell):
        self.root, self.page = cell.locator(".tl-panel").first, cell.page

    def until(self, condition):
        return until(condition, lambda seconds: self.page.wait_for_timeout(1000 * seconds))

    def button(self, label):
        return self.root.get_by_role("button", name=label, exact=True)

    def press(self, label, status):
        self.button(label).click()
        self.reaches(status)

    def reaches(self, status):
        expect(self.root.locator(".tl-status").first).to_have_text(status)

    def tab(self, title):
        self.root.get_by_role("tab", name=title).first.click()

    @property
    def loss(self):
        return self.root.locator("[data-key=loss] .js-plotly-plot")

    def steps_drawn(self):
        self.loss.scroll_into_view_if_needed()  # a chart that is out of sight is not redrawn
        return self.loss.evaluate("plot => plot._fullData?.find(line => line.meta === 'train/loss')?.x.length ?? 0")

    def point_at(self, plot, x, y, axis="yaxis"):
        """Move the mouse to a place in a chart's own coordinates."""
        plot.scroll_into_view_if_needed()
        place = plot.evaluate(
            """(plot, [x, y, axis]) => {
                const {left, top} = plot.getBoundingClientRect(), {xaxis, [axis]: yaxis} = plot._fullLayout;
                return [left + xaxis._offset + xaxis.d2p(x), top + yaxis._offset + yaxis.d2p(y)];
            }""",
            [x, y, axis],
        )
        self.page.mouse.move(*place, steps=2)
        return place

    def click_spike(self, run):
        """Click the highest loss after the first step, which lies on the chart's edge, and give its step."""
        losses = run.history("train/loss").set_index("step")["value"].iloc[1:-1]
        self.page.mouse.click(*self.point_at(self.loss, int(losses.idxmax()), losses.max()))
        expect(self.root.locator(".tl-step")).to_contain_text(f"Step {losses.idxmax()}:")
        return losses.idxmax()

    def sound(self, role):
        audio = self.root.locator(f".tl-clip[data-role='{role}']:visible audio").first
        return audio.evaluate("audio => ({paused: audio.paused, time: audio.currentTime})")

    def play(self, role):
        self.button(f"Play {role}").first.click()
        self.until(lambda: self.sound(role)["time"] > 0)
