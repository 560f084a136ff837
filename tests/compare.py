"""Check that this tree trains what another commit does, to the bit: `python tests/compare.py COMMIT [SET-UP ...]`.

The commit trains the first half of each of `setups.py`. Then it carries on, and so does this tree from a copy of its
folder. This tree also trains both halves. Bits differ between machines, so no reference is stored.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
from setups import SETUPS

import trainlab as tl

ROOT = Path(__file__).parent.parent


def train(source, root, share, names):
    command = [sys.executable, ROOT / "tests" / "setups.py", root, str(share), *names]
    subprocess.run(command, cwd=source, env=os.environ | {"PYTHONPATH": str(source)}, check=True)


def results(path):
    """Tables and tensors by name: everything in a run that does not depend on the clock."""
    run = tl.Run.open(path)
    found = {name: rows.reset_index(drop=True) for name, rows in run.history(branch="all").groupby("name")}
    found |= {
        "sample losses": run.sample_losses().astype({"set": str, "sample": str}),
        "incidents": run.incidents().drop(columns=["where", "message"]),  # which give lines of source
        "events": pd.DataFrame([row for row in run.events().values.tolist() if not row[3].endswith("source")]),
        "problems": run.problems(),
        "checkpoints": run.checkpoints().drop(columns="file"),
        "status": pd.DataFrame([(run.status, run.summary()["reason"], run.step)]),
        "optimizers": [one["state"] for one in torch.load(run.checkpoints()["file"].iloc[-1])["optimizers"].values()],
    }
    return found | {"weights": [run.weights("latest", averaged=False), run.weights("latest"), run.weights("best")]}


def same(first, second):
    if isinstance(first, pd.DataFrame):
        return first.equals(second)
    try:
        torch.testing.assert_close(first, second, atol=0, rtol=0)
    except (AssertionError, TypeError):
        return False
    return True


def differences(first, second):
    first, second = results(first), results(second)
    return [name for name in first | second if not same(first.get(name), second.get(name))]


def main(commit, *names):
    names, different = names or list(SETUPS), False
    with tempfile.TemporaryDirectory() as folder:
        source, old, resumed, new = (Path(folder, name) for name in ("source", "old", "resumed", "new"))
        archive = source.with_suffix(".tar")
        subprocess.run(["git", "archive", "--output", archive, commit, "trainlab"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, source)
        (source / "data_samples").symlink_to(ROOT / "data_samples")
        train(source, old, 0.5, names)
        shutil.copytree(old, resumed)
        train(ROOT, new, 0.5, names)
        for tree, root in [(source, old), (ROOT, resumed), (ROOT, new)]:
            train(tree, root, 1, names)
        for name in names:
            for root in (new, resumed):
                found = differences(old / name, root / name)
                print(f"{name}, {root.name}: {'differs in ' + ', '.join(found) if found else 'bit-identical'}")
                different |= bool(found)
    sys.exit(different)


if __name__ == "__main__":
    main(*sys.argv[1:])
