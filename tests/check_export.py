"""Fail unless trainlab/ is exactly what the notebooks export, with no module edited by hand or left behind."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def modules(root):
    return {path.relative_to(root): path.read_text() for path in (root / "trainlab").rglob("*.py")}


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        shutil.copytree(ROOT / "nbs", scratch / "nbs")
        shutil.copy(ROOT / "settings.ini", scratch)
        for by_hand in (ROOT / "trainlab").rglob("__init__.py"):
            (copy := scratch / by_hand.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(by_hand, copy)
        subprocess.run([Path(sys.executable).with_name("nbdev_export")], cwd=scratch, check=True)
        exported, committed = modules(scratch), modules(ROOT)
    stale = sorted(str(path) for path in {*exported, *committed} if exported.get(path) != committed.get(path))
    if stale:
        sys.exit(
            f"Not what the notebooks export: {', '.join(stale)}. Run `make export`, and delete what has no notebook."
        )
    print(f"trainlab/ is the export of nbs/ ({len(exported)} modules).")


if __name__ == "__main__":
    main()
