"""Loader workers that are spawned, as on macOS and Windows."""

import subprocess
import sys

from jobs import assert_same_run

PROGRAM = """
import dataclasses, multiprocessing, torch, trainlab as tl

@dataclasses.dataclass
class Item:
    input: torch.Tensor
    target: torch.Tensor

class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.clean, self.loaded = torch.arange(48.0).view(16, 3) / 48, multiprocessing.Value("i", 0)
    def __len__(self):
        return len(self.clean)
    def __getitem__(self, index):
        self.loaded.value += torch.utils.data.get_worker_info() is not None
        return Item(self.clean[index] + LEVEL * torch.randn(3), self.clean[index])

LEVEL = 0.1
multiprocessing.set_start_method("spawn", force=True)
for workers in (1, 0):
    torch.manual_seed(0)
    model, data = torch.nn.Linear(3, 3), Noisy()
    options = dict(train=data, batch_size=4, num_workers=workers, run_dir=f"workers{workers}", progress=False)
    tl.Trainer(model, torch.nn.MSELoss(), torch.optim.Adam(model.parameters()), **options).fit(epochs=1)
    assert data.loaded.value == 16 * workers
"""


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=300)


def test_classes_that_no_worker_can_import_give_the_same_run(tmp_path):
    ended = python(tmp_path, "-c", PROGRAM)  # as in a notebook, `__main__` has no file
    assert ended.returncode == 0, ended.stderr
    assert_same_run(tmp_path / "workers1", tmp_path / "workers0")


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    assert "only under `if __name__ == '__main__':`" in python(tmp_path, "train.py").stderr.splitlines()[-1]
