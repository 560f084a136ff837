from pathlib import Path

from doc_settings.common import refuse_warnings

from trainlab.ui.media import media_blocks, sample_blocks, stored_media

refuse_warnings()


def afterwards():
    """The dashboard can show all that the page wrote."""
    shown = sample_blocks(pairs[0], "first", Pairs())
    for name in ("hiss", "own", "gallery", "response"):
        previews = tl.Run.open(Path("runs", name)).previews()
        assert len(previews)
        for _, rows in previews.groupby(["item", "step"]):
            shown += media_blocks(stored_media(rows))
    assert not [block for block in shown if "cannot be shown" in str(block) or "no viewer" in str(block)]
