"""Every Python example in the manual runs, and every command line in it parses."""

import functools
import re
import shlex

import pytest
import typer
from doc_examples import ROOT, blocks, failure
from interface import commands

from trainlab.cli.app import app
from trainlab.recipe_kit.registry import find_recipe
from trainlab.store.options import read_words

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("docs/reference/*.md"))]


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_examples_run(page):
    if traceback := failure(page):
        pytest.fail(traceback, pytrace=False)


def command_lines(page):
    """What follows `trainlab` in each of a page's command lines, including those under `torchrun -m`."""
    for _, script in blocks(page, "sh"):
        yield from re.findall(r"(?:^|-m )trainlab (.*)", script.replace("\\\n", " "), re.MULTILINE)


@functools.cache
def known_commands():
    commands()  # which imports each command's module
    return typer.main.get_command(app).commands


def mistake(line):
    """What is wrong with a command line, or None. The command is not run."""
    name, *arguments = shlex.split(line, comments=True)
    if name not in known_commands():
        return f"there is no command {name}"
    try:
        given = known_commands()[name].make_context(name, arguments).params
        if name == "train" and ".py:" not in given["recipe"]:
            preset = None if str(given["config"]).endswith(".yaml") else given["config"]
            find_recipe(given["recipe"]).options(preset, read_words(given["words"] or []))
    except Exception as error:
        return str(error) or repr(error)


def test_the_command_lines_parse():
    lines = [(page.name, line) for page in PAGES for line in command_lines(page)]
    assert len(lines) > 40
    assert [(page, line, wrong) for page, line in lines if (wrong := mistake(line))] == []


@pytest.mark.parametrize(
    "line", ["trian denoise", "train denoise --fast", "train denoise stesp=3", "train denoise --config lung", "score a"]
)
def test_a_wrong_command_line_is_noticed(line):
    assert mistake(line)
