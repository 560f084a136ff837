"""Fifty trainings, started and stopped in one real kernel, leave nothing behind."""

import json
import os
import time
from pathlib import Path

from jupyter_client.manager import run_kernel

SETUP = """
import gc, json, psutil, torch, trainlab as tl
from ipywidgets.widgets.widget import _instances
from trainlab.utils import release_memory

class Clips(torch.utils.data.Dataset):
    clean = torch.tensor(tl.audio.read_audio(tl.data_samples() / "speech/ru_m_nsh/ru_0006.flac", frames=24000)[0])

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (self.clean + 0.01 * torch.randn(24000))[None], self.clean[None]

def holdings():
    gc.collect()
    release_memory()  # what has just been collected is not held
    own = psutil.Process()
    counts = {"threads": own.num_threads(), "processes": len(own.children(recursive=True)), "files": own.num_fds()}
    return counts | {"widgets": len(_instances), "MB": own.memory_info().rss / 1e6}
"""
START = """
model = torch.nn.Conv1d(1, 1, 1)
model.ballast = torch.ones(2_000_000)  # 8 MB for each trainer that is kept
trainer = tl.Trainer(model, torch.nn.L1Loss(), torch.optim.Adam(model.parameters()), train=Clips(), valid=Clips(),
                     num_workers=1, metrics=[tl.metrics.PESQ()], sample_rate=16000, previews=1,
                     validate_every="never" if number % 5 else "2 steps")
trainer.start()
display(trainer.run) if number % 2 == 0 else None
"""
STOP = "trainer.advance(2); trainer.stop(); trainer.wait(); del trainer, model"


def test_fifty_trainings_leave_nothing_behind(tmp_path):
    # With one arena glibc can give back all that is free, so that what stays is really held.
    with run_kernel(cwd=str(tmp_path), env=os.environ | {"MALLOC_ARENA_MAX": "1"}) as kernel:

        def run(code):
            shown = []
            reply = kernel.execute_interactive(code, timeout=300, output_hook=shown.append)["content"]
            assert reply["status"] == "ok", reply
            return "".join(message["content"].get("text", "") for message in shown)

        def holdings_after(numbers):
            for number in numbers:
                run(f"number = {number}{START}")
                run(STOP)
            return json.loads(run("print(json.dumps(holdings()))"))

        run(SETUP)
        early = holdings_after(range(16))  # in which libraries load and caches fill
        late, deadline = holdings_after(range(16, 50)), time.monotonic() + 40
        allowed = early | {"MB": early["MB"] + 30}
        while (grown := [kind for kind in late if late[kind] > allowed[kind]]) and time.monotonic() < deadline:
            time.sleep(1)  # The kernel closes the sockets of ended threads every ten seconds.
            late = holdings_after([])
    print(early, late)
    assert not grown
    assert len(list(Path(tmp_path, "runs").iterdir())) == 50
