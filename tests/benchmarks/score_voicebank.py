"""Score a denoiser on the 25 pairs of the VoiceBank-DEMAND test set that the manual's figures come from.

python tests/benchmarks/score_voicebank.py RUN_OR_EXPORT NOISY_DIR CLEAN_DIR [--all]

The set is Valentini-Botinhao's (2017, University of Edinburgh, doi:10.7488/ds/2117), and is not part of this project.
Give its noisy_testset_wav and clean_testset_wav folders. voicebank_pairs.txt lists the pairs; --all takes every one.
The manual's figures are from a copy at 16 kHz. The original is resampled, which may move their last digit.
"""

import argparse
from pathlib import Path

import numpy as np

import trainlab as tl
from trainlab.audio import pair_folders, read_audio

RATE = 16000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "noisy", "clean"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    pairs = {Path(noisy).stem: (noisy, clean) for noisy, clean in pair_folders(arguments.noisy, arguments.clean).pairs}
    names = list(pairs) if arguments.all else Path(__file__).with_name("voicebank_pairs.txt").read_text().split()
    if missing := [name for name in names if name not in pairs]:
        parser.error(f"the folders lack {', '.join(missing)}")

    denoiser, metrics = tl.Denoiser.load(arguments.source), [tl.metrics.PESQ(), tl.metrics.STOI(), tl.metrics.SISDR()]
    scores = {"noisy": [], "denoised": []}
    for name in names:
        noisy = read_audio(arguments.noisy / pairs[name][0], RATE)[0]
        clean = read_audio(arguments.clean / pairs[name][1], RATE)[0]
        for side, clip in {"noisy": noisy, "denoised": denoiser(noisy, RATE)}.items():
            scores[side].append([metric.score(clip, clean).value for metric in metrics])
    print(f"Means over {len(names)} pairs at 16 kHz. {metrics[0].setting}.")
    for side, rows in scores.items():
        print(f"{side:10}", *(f"{one.name} {mean:.3f} " for one, mean in zip(metrics, np.mean(rows, 0), strict=True)))


if __name__ == "__main__":
    main()
