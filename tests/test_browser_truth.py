"""In a real JupyterLab with its default settings, the dashboard stays alive, and says so when it is not."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from browser import Panel, expect, write_notebook
from jobs import At, die, finish, start, trainer_for

import trainlab as tl
from trainlab.audio import write_audio

SETUP = f"""
import os, sys, pathlib
sys.path.insert(0, {str(Path(__file__).parents[1] / "nbs/ui")!r})
from toys import *
torch.set_num_threads(1)
torch.manual_seed(0)
pathlib.Path("kernel.pid").write_text(str(os.getpid()))

def tiny(**options):
    model, inputs = nn.Linear(4, 1), torch.randn(4096, 4)
    data = torch.utils.data.TensorDataset(inputs, inputs[:, :1] + torch.randn(4096, 1))
    return tl.Trainer(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.003), train=data, **options)

class Until(tl.Plugin):
    "Finishes a run once a file exists, so that the test says when it ends, however slow the page is."

    def __init__(self, file):
        self.file = file

    def on_step(self, training, step):
        if step.number >= 8 and os.path.exists(self.file):
            training.stop()
"""


@pytest.fixture
def notebook_of(lab_folder, open_notebook, request):
    opened = []

    def opening(*cells, **options):
        write_notebook(lab_folder / (name := f"{request.node.name}.ipynb"), SETUP, *cells)
        opened.append(notebook := open_notebook(name, **options))
        notebook.run("def tiny")
        return notebook

    yield opening
    for notebook in opened:
        if folder := os.environ.get("TRAINLAB_SCREENSHOTS"):
            notebook.page.screenshot(path=Path(folder, f"{request.node.name}.png"))
        notebook.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
        notebook.page.close()


def test_it_returns_after_every_reload(notebook_of):
    notebook = notebook_of("tiny(run_dir='reloaded').start(minutes=30)")
    panel = Panel(cell := notebook.run("reloaded"))
    expect(panel.root).to_contain_text("time left")
    for _ in range(int(os.environ.get("RELOADS", 3))):
        notebook.reload()
        panel.tab("Details")
        expect(panel.button("Write a report")).to_be_visible()
        expect(cell.get_by_text("This is a snapshot")).to_be_hidden()
    notebook.command("docmanager:save")
    notebook.page.evaluate("jupyterapp.shell.currentWidget.close()")
    notebook.page.evaluate(
        "path => jupyterapp.commands.execute('docmanager:open', {path}).then(() => {})",
        "test_it_returns_after_every_reload.ipynb",
    )
    panel.tab("Previews")
    expect(panel.root.get_by_text("No previews yet")).to_be_visible()
    panel.press("Stop", "stopped")


# An output's poll for its widget wakes only once the widgets are rebuilt and its two seconds are up.
BUSY_PAGE = """
const later = window.setTimeout;
window.setTimeout = (wake, ...rest) => {
    if (!new Error().stack.includes("get_model")) return later(wake, ...rest);
    const began = Date.now(), look = () => {
        if (!window.trainlabShared) return later(look);
        while (Date.now() < began + 2100);
        window.missedItsModel = true;
        wake();
    };
    return look();
};
"""


def test_it_returns_to_a_page_that_was_too_busy_to_find_it(notebook_of):
    notebook = notebook_of("tiny(run_dir='busy').start(minutes=30)")
    panel = Panel(cell := notebook.run("busy"))
    expect(panel.root).to_contain_text("time left")
    notebook.page.add_init_script(BUSY_PAGE)
    notebook.reload()
    notebook.page.wait_for_function("window.missedItsModel")
    panel.until(panel.steps_drawn)
    expect(cell.locator(".tl-panel")).to_have_count(1)
    expect(cell.get_by_text("This is a snapshot")).to_be_hidden()
    panel.press("Stop", "stopped")


@pytest.mark.parametrize("how", ["restarted", "killed"])
def test_it_says_when_its_kernel_has_gone(notebook_of, lab_folder, how):
    notebook = notebook_of(f"tiny(run_dir='{how}').start(minutes=30)")
    panel = Panel(cell := notebook.run("minutes=30"))
    expect(panel.root.get_by_text("time left")).to_be_visible()
    expect(panel.root.locator(".tl-banner")).to_have_count(0)
    if how == "killed":
        os.kill(int((lab_folder / "kernel.pid").read_text()), signal.SIGKILL)
    else:
        notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(panel.root.locator(".tl-banner")).to_contain_text("has not heard from its kernel since")
    expect(panel.root.get_by_text("time left")).to_be_hidden()
    icons = "all => all.filter(one => getComputedStyle(one, '::before').content != 'none').length"
    assert cell.locator(".jupyter-widgets-disconnected").evaluate_all(icons) == 0
    if how == "restarted":
        notebook.reload()
        expect(cell.locator(".tl-banner:visible")).to_contain_text("This is a snapshot")
        expect(cell.locator(".tl-status:visible")).to_have_text("was running")


def test_a_reload_during_fit_is_live_or_says_that_it_is_not(notebook_of):
    notebook = notebook_of("tiny(run_dir='blocking').fit(minutes=30)")
    (panel := Panel(cell := notebook.run("blocking", wait=False))).until(panel.steps_drawn)
    notebook.reload()
    expect(cell.locator(".tl-status:visible")).to_have_text(re.compile("running"))
    snapshot = cell.get_by_text("This is a snapshot").is_visible()
    assert snapshot or panel.until(panel.steps_drawn)


def test_a_cell_that_is_run_again_stops_its_first_model(notebook_of, lab_folder):
    notebook = notebook_of("tiny(run_dir='twice', resume=False).start()", "print(tl.live_runs()); tl.stop_all();")
    Panel(notebook.run("twice")).reaches("running")
    expect(notebook.run("twice")).to_contain_text("Stopped and saved twice at step")
    assert [tl.Run.open(lab_folder / name).status for name in ("twice", "twice-2")] == ["stopped", "running"]
    expect(notebook.run("live_runs")).to_contain_text(re.compile(r"\[Run\(.*twice-2', running at step \d+\)\]"))
    assert tl.Run.open(lab_folder / "twice-2").status == "stopped"


def train_elsewhere(run_dir, kill_at):
    trainer_for(run_dir, plugins=[At(kill_at, die)]).fit(2)


def test_a_followed_run_comes_back_by_itself(notebook_of, lab_folder):
    assert finish(start(train_elsewhere, lab_folder / "followed", 12)) == -signal.SIGKILL
    (panel := Panel(notebook_of("tl.Run.open('followed')").run("followed"))).reaches("killed")
    assert finish(start(train_elsewhere, lab_folder / "followed", None)) == 0
    panel.reaches("finished")


def test_waiting_for_a_paused_run(notebook_of, lab_folder):
    begin = "(trainer := tiny(run_dir='waited', plugins=[Until('was-paused')])).start()"
    notebook = notebook_of(begin, "print(trainer.wait().status)")
    Panel(notebook.run("waited")).press("Pause", "paused")
    (lab_folder / "was-paused").touch()
    expect(notebook.run("trainer.wait()")).to_contain_text(re.compile(r"wait\(\) resumes it.\s+finished"))


STEERED = """
trainer = toy_trainer('steered', keep_last='all', checkpoint_every='8 steps')
tl.register_tab('Mine', lambda run: f'<b>{run.step} steps</b>')
trainer.fit(steps=40)
"""


def test_steering(notebook_of, lab_folder):
    panel = Panel(notebook_of(STEERED, color_scheme="dark").run("steered"))
    run = tl.Run.open(lab_folder / "steered")
    find = panel.root.get_by_placeholder("Find a curve")
    for typed, chart in [("lr", "learning rate"), ("valid/loss", "loss")]:
        find.fill(typed)
        expect(panel.root.locator(".tl-chart-title:visible")).to_have_text([re.compile(f"^{chart}")])
    find.fill("lr")
    plot = panel.root.locator("[data-key='learning rate'] .js-plotly-plot")
    assert plot.evaluate("plot => plot._fullLayout.yaxis.range") == [0, 2 * run.summary()["latest"]["train/lr"]]
    find.fill("nothing")
    expect(panel.root).to_contain_text("No curve matches 'nothing'")
    find.fill("")
    panel.tab("Mine")
    expect(panel.root).to_contain_text("<b>40 steps</b>")
    panel.tab("Curves")

    panel.button("Learning rate, roll back, fork…").click()
    choice, options = panel.root.get_by_label("Checkpoint"), panel.root.get_by_placeholder("options, such as")
    expect(choice.locator("option:checked")).to_contain_text("best")
    expect(choice.locator("option", has_text="last healthy")).to_contain_text("step 8")
    choice.select_option(index=0)
    for typed, said in [("", "give the fork a new length"), ("steps=44 lr=fast", "must be above zero")]:
        options.fill(typed)
        panel.button("Fork").click()
        expect(panel.root.locator(".tl-flag:visible")).to_have_text(re.compile(f"^The .*{said}"))

    panel.root.get_by_label("Learning rate", exact=True).fill("2e-3")
    panel.root.get_by_label("Learning rate", exact=True).press("Enter")
    expect(panel.root).to_contain_text("The learning rate is now 0.002")
    choice.select_option(index=2)
    panel.button("Roll back").click()
    expect(panel.root).to_contain_text("Go back from step 40 to step 32?")
    panel.button("Cancel").click()
    expect(panel.button("Yes, roll back")).to_be_hidden()
    assert run.step == 40
    panel.button("Roll back").click()
    panel.button("Yes, roll back").click()
    panel.until(lambda: run.step == 32)
    options.fill("steps=44")
    panel.button("Fork").click()
    expect(panel.root.locator(".tl-panel .tl-status")).to_have_text("finished")
    assert tl.Run.open(lab_folder / "steered-fork").step == 44


DIVERGED = """
trainer = tl.recipe('denoise', run_dir='diverged', steps=500, validate_every='400 steps', batch_size=2, threads=1)
trainer.advance(36)
trainer.set_lr(1e4, now=True)
trainer.fit()
"""


def test_an_undo_does_not_make_a_diverged_checkpoint_healthy(notebook_of, lab_folder):
    panel = Panel(notebook_of(DIVERGED).run("diverged"))
    run = tl.Run.open(lab_folder / "diverged")
    panel.until(lambda: run.step > 36 and run.status == "stopped" and len(run.incidents()))
    there, last = run.checkpoints()["file"].tolist(), run.step
    panel.button("Learning rate, roll back, fork…").click()
    chosen = panel.root.get_by_label("Checkpoint").locator("option:checked")
    expect(chosen).to_have_text("step 0 (last healthy)")
    panel.button("Roll back").click()
    panel.button("Yes, roll back").click()
    expect(panel.root).to_contain_text("Rolled back to step 0")
    panel.button("Undo roll back").click()
    expect(panel.root).to_contain_text("Undone.")
    expect(chosen).to_have_text("step 0 (last healthy)")
    assert run.step == last and {*there} <= {*run.checkpoints()["file"]}
    panel.root.get_by_placeholder("options, such as").fill("steps=3")
    panel.button("Fork").click()
    expect(panel.root.locator(".tl-panel .tl-status")).to_have_text("finished")
    assert tl.Run.open(lab_folder / "diverged-fork").incidents().empty


HEARD = """
pairs = tl.PairedAudio('noisy', 'clean', seconds=0.25)
model = nn.PReLU()
trainer = tl.Trainer(model, nn.L1Loss(), torch.optim.SGD(model.parameters(), 0.01), train=pairs, valid=pairs.whole(),
    batch_size=4, sample_rate=16000, exclude=['train/1.wav'], run_dir='heard', progress=False)
trainer.fit(2)
"""


def test_listening(notebook_of, lab_folder):
    for number, clean in enumerate(np.random.default_rng(0).normal(size=(8, 32000)) / 10):
        noisy = clean + np.roll(clean, 999) / 5
        noisy[30400:30500] *= np.nan if number == 5 else 1
        write_audio(lab_folder / f"clean/{number}.wav", clean, 16000)
        write_audio(lab_folder / f"noisy/{number}.wav", noisy, 16000)
    notebook = notebook_of(HEARD)
    panel = Panel(notebook.run("pairs = "))
    panel.tab("Previews")
    panel.play("input")
    before = panel.root.locator("[data-role=output] audio").get_attribute("src")
    notebook.page.evaluate(
        "jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code: 'trainer.fit(3);'}).done"
    )
    expect(panel.root.locator("[data-role=output] audio")).not_to_have_attribute("src", before)
    expect(panel.root.locator("[data-role=input] button")).to_be_focused()
    panel.root.locator("[data-role=input] audio").evaluate("audio => { audio.loop = true }")
    panel.root.locator("[data-role=input] .tl-picture").click()
    playing = "all => all.some(audio => !audio.paused)"
    panel.until(lambda: panel.root.locator("audio").evaluate_all(playing))
    panel.tab("Suspects")
    panel.until(lambda: not panel.root.locator("audio").evaluate_all(playing))

    rows = panel.root.locator(".tl-paged:visible tbody tr")
    panel.button("mean loss").click()
    expect(rows.filter(has_text="excluded")).to_contain_text(["NaN"])
    rows.filter(has_text="valid/5.wav").click()
    selected = panel.root.locator(".tl-review .tl-sample").first  # beside it is its copy in the other set
    mark = selected.locator("[data-role=input]:visible .tl-mark")
    assert mark.evaluate("mark => mark.style.left") == "95%"
    panel.button("Quarantine").click()
    expect(rows.filter(has_text="valid/5.wav")).to_contain_text("quarantined")
    panel.button("score").click()
    rows.filter(has=panel.page.get_by_role("cell", name="5.wav", exact=True)).click()
    expect(selected.locator(".tl-heading:visible", has_text="5.wav")).to_have_text("5.wav")
    expect(mark).to_have_count(1)
    mark.scroll_into_view_if_needed()


LAYERED = """
torch.manual_seed(0)
model = nn.Sequential(*(one for _ in range(4) for one in (nn.Linear(16, 16), nn.ReLU())), nn.Linear(16, 1))
nn.init.constant_(model[2].bias, -5)
data = torch.utils.data.TensorDataset(torch.randn(512, 16), torch.randn(512, 1))
tl.Trainer(model, nn.MSELoss(), torch.optim.Adam(model.parameters()), train=data, batch_size=16,
    run_dir='layered', progress=False).fit(steps=2000)
"""


def test_layers(notebook_of):
    panel = Panel(notebook_of(LAYERED, color_scheme="dark").run("layered"))
    panel.tab("Layers (1)")
    expect(panel.root.locator(".tl-flag:visible")).to_contain_text("units of layer 3 (ReLU) are dead since step 2")
    panel.root.get_by_label("Show").select_option(label="Share of dead units")
    (plot := panel.root.locator("[data-key=map] .js-plotly-plot")).scroll_into_view_if_needed()
    panel.until(lambda: plot.evaluate("({data: [{y, z}]}) => z[y.indexOf('3 (ReLU)')]?.every(share => share == 1)"))
    panel.root.get_by_label("Show").select_option(label="Size of the activations")
    expect(plot).to_contain_text("1e-1")


SWEPT = """
def experiment(lr=0.05):
    return toy_trainer(None, lr, plugins=[Until('first-may-end' if lr < 0.01 else 'rest-may-end')])

sweep = tl.sweep(experiment, {'lr': [-1, 0.003, 0.03, 0.1], 'seed': [0, 1]}, run_dir='swept', minutes=30)
sweep
"""


def test_a_sweep(notebook_of, lab_folder):
    (lab_folder / "first-may-end").touch()
    notebook = notebook_of(SWEPT)
    panel = Panel(notebook.run("swept"))
    expect(panel.root).to_contain_text(re.compile(r"The sweep swept is going: .*finished"))
    expect(panel.root).to_contain_text("Invalid learning rate")
    panel.button("Stop the sweep").click()
    expect(panel.root).to_contain_text("The same call carries on")

    (lab_folder / "rest-may-end").touch()
    panel = Panel(notebook.run("swept"))
    expect(panel.root).to_contain_text("has ended: 6 finished, 2 failed")
    panel.tab("Previews")
    panel.root.get_by_role("button", name="Play lr=0.1,seed=1").click()
    panel.tab("Options")
    (plot := panel.root.locator("[data-key='valid/loss by lr']")).scroll_into_view_if_needed()
    expect(plot.locator(".point")).to_have_count(6)


MESSY = """
import shutil
for word in ("one", "six", "zero"):
    shutil.copytree(tl.data_samples() / "digits" / word, f"messy/{word}", ignore=shutil.ignore_patterns("*_1?.flac"))
shutil.copy("messy/six/theo_02.flac", "messy/one/twin.flac")
options = {"data.path": "messy", "steps": 60, "batch_size": 16, "model.channels": 8, "export": False}
tl.recipe("classify", options, run_dir="reviewed").start()
"""


def test_suspects_are_reviewed_from_the_keyboard_and_a_confusion_is_played(notebook_of, lab_folder):
    notebook = notebook_of(MESSY, viewport={"width": 1366, "height": 1500})
    panel, keys = Panel(notebook.run("messy")), notebook.page.keyboard
    panel.reaches("finished")
    panel.tab("Confusion")
    panel.root.get_by_title(re.compile("labelled zero and predicted zero")).click()
    expect(panel.root.locator(".tl-sample:visible .tl-heading").first).to_contain_text("zero/")
    expect(panel.button("Play recording")).to_be_visible()
    if folder := os.environ.get("TRAINLAB_SCREENSHOTS"):
        notebook.page.screenshot(path=Path(folder, "confusion.png"))

    panel.tab("Suspects")
    panel.root.get_by_role("cell", name="one/twin.flac", exact=True).click()
    expect(panel.root.locator(".tl-sample:visible .tl-player")).to_have_count(2)
    played = notebook.page.evaluate_handle("() => ({count: 0})")
    played.evaluate("own => addEventListener('trainlab-play', () => own.count++)")
    keys.press("Space"), keys.press("p")
    assert played.evaluate("own => own.count") == 2
    review = tl.Run(lab_folder / "reviewed").review
    for count, key in enumerate("xk", 1):
        keys.press(key)
        panel.until(lambda count=count: len(review.decisions) == count)
    assert review.decisions[0][::2] == ("one/twin.flac", "exclude") and review.decisions[1].decision == "keep"
    panel.button("Fork with them").click()
    expect(panel.root.get_by_text("The fork is training below")).to_be_visible()
