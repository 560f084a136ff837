"""How well the `asr` recipe's suspects find wrong transcripts, with its defaults.

3% of the rows get another row's transcript. The corpus's own faults, which are remarks in brackets, are taken out
first. Give `prompts` or `digits` (six other speakers, at 8 kHz) to run one alone. Each takes about six minutes.
"""

import random
import re
import sys
import tempfile
import warnings
from pathlib import Path

from sklearn.metrics import average_precision_score

import trainlab as tl


def prompts():
    entries = tl.Manifest(tl.data_samples() / "prompts").entries
    return {entry.file: entry.text for entry in entries if not re.search(r"[\[(<]", entry.text)}


def digits():
    return {file: file.parent.name for file in sorted((tl.data_samples() / "digits").glob("*/*_0[0-7].flac"))}


def measure(texts, folder):
    draw, right = random.Random(1), dict(texts)
    wrong = draw.sample(list(texts), round(0.03 * len(texts)))
    for file in wrong:
        others = [text for text in right.values() if tl.metrics.wer(text, right[file]) > 0]
        texts[file] = draw.choice(others)
    (folder / "planted.tsv").write_text("".join(f"{file}\t{text}\n" for file, text in texts.items()))
    run = tl.recipe("asr", {"data.path": folder / "planted.tsv", "progress": False}, run_dir=folder / "run").fit()
    table, summary = run.suspects(), run.summary()
    bad = table["sample"].isin(map(str, wrong))
    heard = table["reasons"][bad].map(lambda reasons: any("the model heard" in reason for reason in reasons))
    print(f"  WER {summary['baseline']['valid/wer']:.3f} before and {summary['best']['valid/wer']:.3f} after")
    print(f"  average precision {average_precision_score(bad, table['score']):.3f} for {bad.sum()} of {len(table)}")
    print(f"  flagged: {table['flagged'][bad].sum()} of those, and {table['flagged'][~bad].sum()} others")
    print(f"  with what the model heard as a reason: {heard.sum()}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", tl.TrainlabWarning)
    for corpus in (prompts, digits):
        if corpus.__name__ in sys.argv or len(sys.argv) == 1:
            print(corpus.__name__)
            with tempfile.TemporaryDirectory() as folder:
                measure(corpus(), Path(folder))
