"""The tour and the dashboard, in a real JupyterLab and a real Chromium."""

import re
from pathlib import Path

import nbformat
import pytest
from browser import Panel, expect, write_notebook

import trainlab as tl

ROOT = Path(__file__).parents[1]
HOSTILE = '<img src=x onerror="alert(1)">&$x$.wav'  # the name of a sample in nbs/ui/toys.py
# As on a slow machine, no widget's script loads within anywidget's two seconds.
SLOW = "const {timeout} = AbortSignal; AbortSignal.timeout = ms => ms == 2000 ? late : timeout.call(AbortSignal, ms);"
SLOW += "const late = {addEventListener: (_, give_up) => give_up()}"


def short_tour(path):
    """The tour with little validation, whose first run goes on until it is stopped."""
    tour = nbformat.read(ROOT / "nbs/index.ipynb", 4)
    settings, training = [cell for cell in tour.cells if cell.cell_type == "code"][:2]
    settings.source += "\nimport functools\nSTEPS = 12\ntorch.set_num_threads(1)"
    settings.source += "\ntl.recipe = functools.partial(tl.recipe, valid_subset=2)"
    assert "steps=STEPS" in training.source
    training.source = training.source.replace("steps=STEPS", "steps=100_000, validate_every='4 steps'")
    nbformat.write(tour, path)
    return [cell.source for cell in tour.cells if cell.cell_type == "code"]


def test_tour(lab_folder, open_notebook):
    settings, start, pause_and_resume, *rest, own_model = short_tour(lab_folder / "index.ipynb")
    notebook = open_notebook("index.ipynb")
    notebook.run(settings)
    panel = Panel(cell := notebook.run(start))
    run = tl.Run.open(lab_folder / "runs/tour")

    drawn = panel.until(panel.steps_drawn)
    panel.until(lambda: panel.steps_drawn() > max(drawn, 8))
    panel.press("Pause", "paused")
    step = run.step
    panel.until(lambda: panel.steps_drawn() == step)
    panel.button("One step").click()
    panel.until(lambda: panel.steps_drawn() == step + 1)
    panel.reaches("paused")
    expect(panel.root.locator("[data-key=stoi] .tl-chart-title")).to_contain_text("baseline")

    spike = panel.click_spike(run)
    worst = run.sample_losses(spike).query("set == 'train'").nlargest(1, "value")["sample"].iloc[0]
    expect(panel.root.locator(".tl-step .tl-selected")).to_contain_text(worst)
    panel.play("input")
    panel.button("Close").click()

    panel.tab("Previews")
    expect(panel.button("Play removed")).to_be_visible()
    assert panel.sound("output") == {"paused": True, "time": 0}
    times = panel.root.locator(".tl-clips:visible").evaluate(
        """async clips => {
            const [before, after] = clips.querySelectorAll("audio"), buttons = clips.querySelectorAll("button");
            buttons[0].click();
            while (before.currentTime < 0.3) await new Promise(done => setTimeout(done, 5));
            buttons[1].click();
            const seen = [before.currentTime, after.currentTime, before.paused, after.paused];
            buttons[1].click();
            return seen;
        }"""
    )
    assert times == [pytest.approx(times[1], abs=0.1), pytest.approx(times[0], abs=0.1), True, False]
    picture = panel.root.locator("[data-role=output] .tl-spectrum img")
    latest = picture.get_attribute("src")
    panel.root.get_by_role("slider").press("Home")
    expect(panel.root.get_by_text("step 4", exact=True)).to_be_visible()
    expect(picture).not_to_have_attribute("src", latest)

    panel.tab("Suspects")
    rows = panel.root.locator(".tl-paged:visible tbody tr")
    expect(panel.root).to_contain_text("samples are flagged")
    panel.button("Next").click()
    expect(panel.root.get_by_text(re.compile("^9–16 of"))).to_be_visible()
    chosen = rows.filter(has=panel.page.get_by_role("cell", name="train", exact=True)).first
    name = chosen.locator("td").first.inner_text()
    chosen.click()
    panel.play("recording")
    panel.button("Quarantine").click()
    expect(rows.filter(has_text="quarantined")).to_contain_text(name)
    assert run.quarantined() == [name]
    panel.button("Release").click()
    panel.until(lambda: not run.quarantined())

    panel.tab("Curves")
    panel.press("Resume", "running")
    notebook.run(pause_and_resume)
    panel.until(lambda: panel.steps_drawn() > step + 2)
    panel.press("Stop", "stopped")
    assert cell.locator(".jp-RenderedText").count() == 1  # the opening line, and nothing from the thread
    cells = [notebook.run(source) for source in rest]
    expect(notebook.cell("tl.listen(").get_by_role("button", name="Play removed")).to_be_visible()
    compared = Panel(notebook.cell("tl.compare("))
    expect(compared.root.get_by_role("cell", name="optimizer.lr", exact=True)).to_be_visible()
    expect(compared.root.locator(".legend").first).to_contain_text("lr-0.001")
    assert "Wrote" in "".join(one.inner_text() for one in cells)
    own = notebook.run(own_model)
    Panel(own).reaches("finished")
    expect(own.locator(".tl-panel")).to_have_count(1)

    notebook.command("docmanager:save")
    assert (lab_folder / "index.ipynb").stat().st_size < 2e6
    notebook.page.add_init_script(SLOW)
    notebook.page.reload()
    notebook.ready()
    panel.until(lambda: panel.steps_drawn() == run.step)
    expect(cell.get_by_text("A snapshot at step")).to_be_hidden()

    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    notebook.page.reload()
    expect(cell.get_by_text(f"A snapshot at step {run.step}.")).to_be_visible()
    expect(cell.locator(".tl-chart img").first).to_be_visible()
    assert not re.search("Loading widget|Error displaying", notebook.page.locator(".jp-Notebook").inner_text())
    notebook.page.close()


TOYS = f"""
import sys, time, pathlib
sys.path.insert(0, {str(ROOT / "nbs/ui")!r})
from toys import *

class Spoilt(Tones):
    def __getitem__(self, index):
        noisy, clean = super().__getitem__(index)
        return noisy * (torch.nan if index == 9 else 1), clean

class Hold(tl.Plugin):
    def on_step(self, training, step):
        tl.log(HOSTILE, 1.0)
        if training.step == 20:
            training.writer.flush()
            until(pathlib.Path("go-on").exists)
"""


def test_blocking_fit_incidents_and_names_as_text(browser, lab_folder, open_notebook):
    fit = "toy_trainer('toy', train=Spoilt(32, faulty=True), plugins=[Hold()], progress=True).fit(epochs=5)"
    write_notebook(lab_folder / "toy.ipynb", TOYS, fit, "tl.write_report(_, 'toy.html')")
    notebook = open_notebook("toy.ipynb")
    notebook.page.evaluate(f"() => {{{SLOW}}}")
    notebook.run("class Spoilt")
    panel = Panel(cell := notebook.run(fit, wait=False))
    panel.until(lambda: panel.steps_drawn() == 20)
    expect(panel.root).to_contain_text("The buttons cannot respond")
    expect(panel.button("Pause")).to_be_disabled()
    (lab_folder / "go-on").touch()
    panel.reaches("finished")
    notebook.run("write_report")
    expect(cell.locator(".tl-panel")).to_have_count(1)
    expect(panel.root.locator(".tl-chart-title", has_text=HOSTILE)).to_be_visible()

    run = tl.Run.open(lab_folder / "toy")
    panel.click_spike(run)
    expect(panel.root.locator(".tl-step .tl-selected")).to_contain_text(HOSTILE)

    incident = run.incidents().query("not kind.str.contains('spike')").iloc[0]
    panel.tab("Incidents")
    panel.root.locator(".tl-paged:visible tbody tr", has_text="tone-9.wav").last.click()
    expect(panel.root.get_by_text(f"Incident {incident['id']} at step {incident['step']}")).to_be_visible()
    expect(panel.root.locator("[data-key='Size by layer'] .js-plotly-plot")).to_be_visible()
    expect(panel.root.locator(".tl-flag:visible")).to_contain_text(["NaN or infinite"])

    panel.tab("Suspects")
    plot = panel.root.locator("[data-key=Samples] .js-plotly-plot")
    expect(plot.locator(".point").first).to_be_visible()
    place = "plot => ['x', 'y'].map(axis => plot._fullData.find(one => one.name === 'flagged')[axis][AT])"
    flagged = run.suspects().dropna(subset="mean_loss").query("flagged")["sample"].tolist()
    panel.point_at(plot, *plot.evaluate(place.replace("AT", str(flagged.index(HOSTILE)))))
    expect(plot.locator(".hovertext")).to_contain_text(HOSTILE)
    assert notebook.page.locator("img[src=x]").count() == 0
    notebook.page.close()

    report, fetched = Panel(browser.new_page().locator("html")), []
    report.root = report.page.locator("body")
    report.page.on("request", lambda request: fetched.append(request.url))
    report.page.goto((lab_folder / "toy.html").as_uri())
    report.until(lambda: report.steps_drawn() == run.step)
    report.play("output")
    expect(report.root.get_by_role("cell", name=HOSTILE, exact=True).first).to_be_visible()
    assert [url for url in fetched if not url.startswith("data:")] == [(lab_folder / "toy.html").as_uri()]
    report.page.emulate_media(color_scheme="dark")
    expect(report.root).to_have_css("color", "rgb(255, 255, 255)")
    expect(report.root).to_have_css("background-color", re.compile(r"^rgb\(\d\d?, \d\d?, \d\d?\)$"))
    report.page.close()


def test_meshes_are_drawn_and_the_latent_slider_moves_them(lab_folder, open_notebook):
    options = {"data.cache": lab_folder / "cache", "data.frequencies": 128, "progress": False, "threads": 1}
    tl.recipe("mesh", options, steps=2, run_dir=lab_folder / "mesh").fit()
    write_notebook(lab_folder / "mesh.ipynb", "import trainlab as tl\ntl.Run.open('mesh')")
    panel = Panel(open_notebook("mesh.ipynb").run("Run.open"))
    panel.tab("Previews")
    (plot := panel.root.locator("[data-key=mesh] .js-plotly-plot")).scroll_into_view_if_needed()
    expect(plot).to_contain_text("reconstruction · error_mm")
    assert plot.evaluate("plot => plot._fullData.map(mesh => new Set(mesh.intensity).size > 1000)") == [False, True]

    panel.root.get_by_label("Sample", exact=True).select_option(label="interpolation")
    expect(plot).to_contain_text("in latent space")
    corner = "plot => ['x', 'y', 'z'].map(axis => plot._fullData[1][axis][0])"
    before, rail = plot.evaluate(corner), plot.locator(".slider-rail-touch-rect")
    rail.click(position={"x": rail.bounding_box()["width"] / 2, "y": 8})
    panel.until(lambda: plot.evaluate(corner) != before)
    assert plot.evaluate("plot => plot._fullLayout.sliders[0].active") == 5
