"""Fifty trainings, started and stopped in one real kernel, leave nothing behind."""

import json
from pathlib import Path

from jupyter_client.manager import run_kernel

SETUP = """
import gc, json, psutil, torch, trainlab as tl
from ipywidgets.widgets.widget import _instances

class Clips(torch.utils.data.Dataset):
    clean = torch.tensor(tl.audio.read_audio(tl.data_samples() / "speech/ru_m_nsh/ru_0006.flac", frames=24000)[0])

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (self.clean + 0.01 * torch.randn(24000))[None], self.clean[None]

def holdings():
    gc.collect()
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
display(trainer.start())
"""
STOP = "trainer.advance(2); trainer.stop(); trainer.wait(); del trainer, model"


def test_fifty_trainings_leave_nothing_behind(tmp_path):
    with run_kernel(cwd=str(tmp_path)) as kernel:

        def run(code):
            shown = []
            reply = kernel.execute_interactive(code, timeout=300, output_hook=shown.append)["content"]
            assert reply["status"] == "ok", reply
            return "".join(message["content"].get("text", "") for message in shown)

        run(SETUP)
        held = []
        for trainings in (15, 35):  # libraries load, and caches fill, in the first few
            for number in range(trainings):
                run(f"number = {number}{START}")
                run(STOP)
            held.append(json.loads(run("import time; time.sleep(3); print(json.dumps(holdings()))")))
    print(held)
    early, late = held
    assert len(list(Path(tmp_path, "runs").iterdir())) == 50
    assert late.pop("MB") < early.pop("MB") + 30
    assert all(late[kind] <= early[kind] for kind in early), held
