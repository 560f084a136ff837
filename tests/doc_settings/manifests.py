from pathlib import Path

from doc_settings.common import copy_speech

import trainlab as tl

copy_speech("corpus/first.flac")
Path("corpus/train.tsv").write_text("path\ttext\nfirst.flac\tA sentence.\n")
