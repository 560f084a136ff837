from pathlib import Path

from doc_settings.common import cap_runs, shrink_recipe
from PIL import Image, ImageDraw


def draw(text, path):
    ImageDraw.Draw(image := Image.new("L", (48, 16), "white")).text((2, 2), text)
    image.save(path)


Path("images").mkdir()
for at, word in enumerate(["red", "fox", "den", "owl"] * 4):
    draw(word, f"images/{word}_{at}.png")
draw("fox", "new.png")
cap_runs(2)
shrink_recipe("ocr", {"batch_size": 4, "model.size": 4, "model.hidden": 8})
