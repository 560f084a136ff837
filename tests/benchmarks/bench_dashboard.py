"""What the dashboard costs: training's slowdown, the time that Pause takes, and opening a run of a million steps.

python tests/benchmarks/bench_dashboard.py [--steps N] [--repeats N] [--long-steps N]

The first two are measured in a real JupyterLab, whose Chromium shares the machine with training.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import trainlab as tl
from trainlab.store.folder import RunFolder
from trainlab.store.history import Position
from trainlab.ui.dashboard import Dashboard

sys.path.insert(0, str(Path(__file__).parents[1]))
from browser import CHROMIUM, Notebook, chromium, expect, jupyterlab, until, write_notebook

SPIKES = 200


def long_run(path, steps):
    """Write a run that logged three values at each step, and give the steps of the spikes in its loss."""
    rng, folder = np.random.default_rng(0), RunFolder(path)
    path.mkdir()
    folder.describe(status="finished", total_steps=steps)
    folder.history.create()
    loss = np.arange(1, steps + 1) ** -0.2 + rng.uniform(0, 0.05, steps)
    spikes = np.linspace(0, steps, SPIKES, endpoint=False).astype(int) + rng.integers(1, steps // SPIKES // 2, SPIKES)
    loss[spikes - 1] += rng.uniform(1, 3, SPIKES)
    series = {"train/loss": loss, "train/grad_norm": rng.lognormal(size=steps), "train/lr": np.linspace(1e-3, 0, steps)}
    for name, values in series.items():
        rows = [(0, step, 1, step / 50, name, value) for step, value in enumerate(values.tolist(), 1)]
        folder.history.commit({"scalars": rows}, Position(0, steps, 1, steps / 50))
    return spikes


def opening(path, steps):
    spikes = long_run(path, steps)
    started = time.perf_counter()
    dashboard = Dashboard(tl.Run.open(path))
    dashboard.refresh()
    seconds = time.perf_counter() - started
    shown = dashboard.loss.blocks[0]["figures"][0]["data"][0]["x"]
    size = len(dashboard.loss.sent) + len(dashboard.others.sent)
    dashboard.close()
    print(f"All curves of a run of {steps:,} steps are read in {seconds:.2f} s (goal 2 s).")
    print(f"It sends {len(shown):,} points of the loss, {size / 1e3:.0f} kB for all charts,", end=" ")
    print(f"and {np.isin(spikes, shown).sum()} of {SPIKES} one-step spikes.")


METER = """
import time, trainlab as tl

class Meter(tl.Plugin):
    def on_start(self, training):
        self.began = time.process_time(), time.thread_time()

    def on_end(self, training):
        seconds = time.process_time() - self.began[0], time.thread_time() - self.began[1]
        training.writer.describe(cpu_seconds=seconds)

def metered(**options):
    trainer = tl.recipe("denoise", threads=1, **options)
    return trainer.configure(plugins=[*trainer.config.plugins, Meter()])

metered(steps=2).configure(progress=False).fit();  # warm up
"""


def slowdown(notebook, folder, repeats):
    """The kernel's CPU seconds for each of its training thread's. A busy host stretches both alike."""
    seconds = {"closed": [], "open": []}
    for repeat in range(repeats):
        for kind in sorted(seconds, reverse=repeat % 2):  # alternately first
            before = set(folder.glob("runs/*"))
            cell = notebook.run(f"# {kind}")
            if kind == "open":
                expect(cell.locator(".js-plotly-plot").first).to_be_visible()
            (path,) = set(folder.glob("runs/*")) - before
            run = tl.Run.open(path)
            while run.folder.about()["status"] == "running":
                notebook.page.wait_for_timeout(1000)
            assert run.status == "finished", run.summary()["reason"]
            seconds[kind].append(run.folder.about()["cpu_seconds"])
    for kind, pairs in seconds.items():
        listed = ", ".join(f"{kernel:.1f} for {training:.1f}" for kernel, training in pairs)
        print(f"denoise with the dashboard {kind}, in CPU seconds of the kernel for those of training: {listed}")
    closed, opened = (statistics.median(kernel / training for kernel, training in one) for one in seconds.values())
    print(f"An open dashboard costs the kernel {opened / closed - 1:+.1%} (goal 5%).")
    return run.summary()["seconds"] / run.step


def first_sound(folder):
    """In a new process with an empty cache of compiled code."""
    code = (
        "import time, numpy, trainlab as tl; tl.Trainer; began = time.process_time(); "
        "noise = numpy.random.default_rng(0).normal(size=32000) / 10; "
        "tl.listen(input=noise + noise[::-1], target=noise, sample_rate=16000).snapshot(); "
        "print(f'The first sound takes {time.process_time() - began:.1f} CPU seconds (goal 5).')"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"NUMBA_CACHE_DIR": str(folder)}, check=True)


def pausing(notebook, step_seconds):
    panel, times = notebook.run("# pause").locator(".tl-panel"), []
    until(lambda: "steps a second" in panel.inner_text())
    for _ in range(7):
        for label, status in [("Pause", "paused"), ("Resume", "running")]:
            expect(pressed := panel.get_by_role("button", name=label, exact=True)).to_be_enabled()
            seconds = pressed.evaluate(
                """async (button, status) => {
                    const panel = button.closest(".tl-panel"), started = performance.now();
                    button.click();
                    while (!panel.querySelector(`.tl-status-${status}`)) await new Promise(requestAnimationFrame);
                    return (performance.now() - started) / 1000;
                }""",
                status,
            )
            times += [seconds] * (label == "Pause")
        notebook.page.wait_for_timeout(700)
    panel.get_by_role("button", name="Stop", exact=True).click()
    expect(panel.locator(".tl-status")).to_have_text("stopped")
    print(f"From a click on Pause to 'paused' on the page: median {statistics.median(times):.2f} s,", end=" ")
    print(f"longest {max(times):.2f} s (goal 0.5 s plus a step of {step_seconds:.2f} s).")


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="the length of the denoise runs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long-steps", type=int, default=1_000_000)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        opening(folder / "long", options.long_steps)
        first_sound(folder / "cache")
        if not CHROMIUM:
            return print("Chromium is not on the PATH, so the slowdown and Pause were not measured.")
        start = f"metered(steps={options.steps}).start()"
        cells = [
            METER,
            f"{start};  # closed",
            f"{start}  # open",
            "tl.recipe('denoise', validate_every='1000 steps').start()  # pause",
            "tl.Run.open('long')",
        ]
        write_notebook(folder / "bench.ipynb", *cells)
        with jupyterlab(folder) as address, chromium() as browser:
            notebook = Notebook(browser, address("bench.ipynb"))
            notebook.run("# warm up")
            pausing(notebook, slowdown(notebook, folder, options.repeats))
            started = time.perf_counter()
            notebook.run("open('long')").locator("[data-key=loss] .scatterlayer .js-line").first.wait_for()
            print(f"From running its cell to the long run's loss on the page: {time.perf_counter() - started:.2f} s.")


if __name__ == "__main__":
    main(sys.argv[1:])
