"""How much W&B and TensorBoard together slow the denoise recipe. The goal is at most 3%.

The recipe takes too long to be run whole several times. So pairs of runs take its first 200 steps, which end with a
validation, previews and a checkpoint. W&B is online, against the tests' loopback server in this
process. The clients' start (in the first 80 steps) and the closing (suspects and the last uploads) come once in a run;
the rest of the recipe is taken to be slowed as much as the stretch between those two.
"""

import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import trainlab as tl

sys.path.insert(0, str(Path(__file__).parents[1]))
from standins import KEY, WandBServer

STEPS, OPENING, PAIRS, MOST_SECONDS = 200, 80, 4, 165


class Clock(tl.Plugin):
    def on_step(self, training, step):
        if step.number <= OPENING:
            self._opened = time.perf_counter()

    def on_end(self, training):
        self._ended = time.perf_counter()


def seconds(folder, trackers, steps=STEPS):
    """The times of the opening, the middle and the closing of `fit`."""
    trainer = tl.recipe("denoise", run_dir=tempfile.mkdtemp(dir=folder), steps=steps, trackers=trackers, progress=False)
    trainer.configure(plugins=[*trainer.config.plugins, clock := Clock()])
    with contextlib.redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        run = trainer.fit()
    times = clock._opened - started, clock._ended - clock._opened, time.perf_counter() - clock._ended
    assert "The tracker" not in (run.path / "train.log").read_text(), "a tracker failed"
    return times


def whole_ratio(plain, tracked, rounds):
    later = (rounds - 1) * (plain[0] + plain[1])
    return (sum(tracked) + later * tracked[1] / plain[1]) / (sum(plain) + later)


def main():
    began, last, pairs, both = time.perf_counter(), 0.0, [], ["wandb", "tensorboard"]
    with tempfile.TemporaryDirectory() as folder, WandBServer() as server:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            del os.environ[name]
        variables = server.environment(folder) | {"WANDB_API_KEY": KEY, "WANDB_BASE_URL": server.url}
        os.environ.update({name: value for name, value in variables.items() if name != "HOME"})
        rounds = tl.recipe("denoise").config.goal.steps / STEPS
        seconds(folder, both, steps=2)
        while len(pairs) < PAIRS and time.perf_counter() - began + 1.1 * last < MOST_SECONDS:
            started, order = time.perf_counter(), -1 if len(pairs) % 2 else 1
            pairs.append([seconds(folder, trackers) for trackers in [[], both][::order]][::order])
            last = time.perf_counter() - started
            plain, tracked = (" + ".join(f"{part:.2f}" for part in times) for times in pairs[-1])
            print(f"opening + middle + closing: {plain} s plain, {tracked} s tracked", flush=True)
        assert [len(run["history"]) >= STEPS for run in server.runs.values()] == [False] + [True] * len(pairs)
    opening, closing = (statistics.median(tracked[at] - plain[at] for plain, tracked in pairs) for at in (0, 2))
    middle = statistics.median(tracked[1] / plain[1] for plain, tracked in pairs)
    short = statistics.median(sum(tracked) / sum(plain) for plain, tracked in pairs)
    whole = sorted(whole_ratio(*pair, rounds) for pair in pairs)
    print(f"{STEPS} steps: {short:.3f}x (opening {opening:+.1f} s, middle {middle:.3f}x, closing {closing:+.1f} s)")
    print(
        f"The whole recipe, {rounds:g} such rounds: {statistics.median(whole):.3f}x "
        f"({whole[0]:.3f} to {whole[-1]:.3f} in {len(pairs)} pairs). The goal is at most 1.03x."
    )


if __name__ == "__main__":
    main()
