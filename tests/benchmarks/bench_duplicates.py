"""Near-duplicates: how many an audit finds among real recordings, and its time and memory at 10,000 and 100,000 clips.

Give `accuracy` or `scale` to run one alone. The second writes 2 GB to a temporary folder. Its clips reuse 900
recordings, so many are partial copies by chance, and it says nothing of accuracy.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from copies import CHANGES

import trainlab as tl
from trainlab.audio import read_audio, resample


def write(path, clip, rate):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, clip / max(1, np.abs(clip).max()), rate)


def corpora():
    samples = tl.data_samples()
    sounds = [read_audio(file) for file in sorted([*samples.glob("noise/*"), *samples.glob("music/*")])]
    return {
        "digits": [read_audio(file) for file in sorted(samples.glob("digits/*/*"))],
        "sentences": [read_audio(file) for file in sorted(samples.glob("speech/*/*"))],
        "sounds": [(one[at : at + 32000], rate) for one, rate in sounds for at in range(0, len(one) - 32000, 32000)],
    }


def accuracy():
    """Half of each corpus is one folder. The other folder has the other half, and copies of a third of the first."""
    rng, rows = np.random.default_rng(1), []
    for name, clips in corpora().items():
        with tempfile.TemporaryDirectory() as folder:
            first, second, planted = Path(folder, "first"), Path(folder, "second"), {}
            for at, clip in enumerate(clips):
                write((first, second)[at % 2] / f"{at}.wav", *clip)
            for turn, at in enumerate(2 * rng.permutation(len(clips) // 2)[: len(clips) // 6]):
                change = CHANGES[turn % len(CHANGES)]
                write(second / f"copy{at}.wav", *change(*clips[at], rng))
                planted[f"copy{at}.wav"] = f"{at}.wav", change.__name__
            partners = tl.audit(second, against=first, progress=False).set_index("sample")["partner"]
        others = partners.drop(list(planted))
        print(f"{name}: {(others != '').sum()} of {len(others)} other recordings are given a partner")
        rows += [(name, change, partners[copy] == original) for copy, (original, change) in planted.items()]
    table = pd.DataFrame(rows, columns=["corpus", "change", "found"])
    print(table.pivot_table("found", "change", "corpus", margins=True).round(2), f"\n{len(table)} copies")


def blend(clips, rng):
    """A new clip of about a second: two spoken digits, each at a speed of its own, one after the other."""
    return np.concatenate([resample(clips[at][0], 8000, 8000 * rng.uniform(0.8, 1.25)) for at in rng.choice(900, 2)])


def scale():
    rng, clips, made = np.random.default_rng(2), corpora()["digits"], 0
    with tempfile.TemporaryDirectory() as folder:
        for count in (10_000, 100_000):
            while made < count:
                write(Path(folder, f"{made // 1000}", f"{made}.wav"), clip := blend(clips, rng), 8000)
                if (made := made + 1) % 100 == 99:
                    change = CHANGES[made // 100 % len(CHANGES)]
                    write(Path(folder, f"{made // 1000}", f"{made - 1}z.wav"), *change(clip, 8000, rng))
                    made += 1
            done = subprocess.run([sys.executable, __file__, "audit", folder], capture_output=True, check=True)
            print(f"{count:,} clips, of which {count // 100:,} are copies:", json.loads(done.stdout))


def audit(folder):
    started = time.perf_counter()
    table = tl.audit(folder, progress=False)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"rows": len(table), "seconds": round(seconds), "MB": round(peak)}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["audit"]:
        audit(sys.argv[2])
    else:
        for part in (accuracy, scale):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part()
