"""Describe the public interface as plain data. At a release: `python tests/interface.py > tests/released/NAME.json`."""

import dataclasses
import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import typer
import yaml

import trainlab as tl

ROOT = Path(tl.__file__).parent.parent
RECIPES = ("denoise", "mesh", "ocr", "samplernn")


def find(path):
    """The object at a path such as `trainlab.audio:read_audio` or `trainlab:Trainer.fit`."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def parameters(function):
    """Each parameter as [name, kind, default]. A default is its repr, and None where there is none."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # not callable, or a built-in exception
        return None
    return [
        [one.name, one.kind.name, None if one.default is one.empty else re.sub(" at 0x\\w+", "", repr(one.default))]
        for one in found
    ]


def members(kind):
    """The names of a class's public methods, properties and fields, as far as trainlab defines them."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("trainlab")]
    names = {name for base in own for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def exported(namespace):
    for name in namespace.__all__:
        if inspect.ismodule(inner := getattr(namespace, name)):
            yield from exported(inner)
        else:
            yield f"{namespace.__name__}:{name}"


def documented():
    """The import paths that the manual and the tutorials use."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "nbs/index.ipynb", *ROOT.glob("nbs/tutorials/*.ipynb")]
    for text in (page.read_text() for page in pages):
        for module, names in re.findall(r"from (trainlab[\w.]*) import ([\w, ]+)", text):
            yield from (f"{module}:{name.strip()}" for name in names.split(","))
        yield from map(":".join, re.findall(r"`(trainlab(?:\.\w+)+)\.(\w+)\(", text))


@functools.cache
def shown_words():
    """The names that the docs and the tutorials import, use as an attribute or a keyword, or put in backticks."""
    pages = [
        ROOT / "README.md",
        *ROOT.glob("docs/**/*.md"),
        ROOT / "nbs/index.ipynb",
        *ROOT.glob("nbs/tutorials/*.ipynb"),
    ]
    text = "\n".join(page.read_text() for page in pages)
    imported = " ".join(re.findall(r"import ([\w, ]+)", text))
    return {*re.findall(r"[.`](\w+)", text), *re.findall(r"(\w+)[=(]", text), *re.findall(r"\w+", imported), "__call__"}


def is_shown(path):
    """Whether the docs show the last name of a path."""
    return re.split("[.:]", path)[-1] in shown_words()


def names():
    found = {}
    for path in sorted({*exported(tl), *documented()}):
        found[path] = parameters(value := find(path))
        if inspect.isclass(value):
            for name in filter(is_shown, members(value)):
                member = getattr(value, name, None)
                found[f"{path}.{name}"] = parameters(member) if inspect.isroutine(member) else None
    return found


def commands():
    """Each command's arguments in order, and its flags with their defaults."""
    from trainlab.cli.app import app

    for module in sorted(Path(tl.__file__).parent.glob("cli/[!_]*.py")):
        importlib.import_module(f"trainlab.cli.{module.stem}")
    found = {}
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        options = [one for one in command.params if one.param_type_name == "option"]
        found[name] = {
            "arguments": [[one.nargs, one.required] for one in arguments],
            "flags": {
                flag: [str(one.default), one.required] for one in options for flag in one.opts + one.secondary_opts
            },
        }
    return found


def recipe_options(name, preset=None):
    from trainlab.cli.app import captured

    commands()
    printed = captured("options", name, *(["--config", preset] if preset else []))
    assert printed.status == 0, printed.err
    return dotted(yaml.safe_load(printed.out.replace(str(Path.cwd()), ".")))


def dotted(options, prefix=""):
    found = {}
    for key, value in options.items():
        found |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def recipes():
    """Each recipe's options with their defaults, and what each preset changes."""
    found = {}
    for name in RECIPES:
        found[name] = defaults = recipe_options(name)
        module = importlib.import_module(f"trainlab.recipes.{name}.recipe")
        (presets,) = [
            kind.presets for kind in vars(module).values() if inspect.isclass(kind) and vars(kind).get("presets")
        ]
        for preset in presets:
            own = recipe_options(name, preset)
            found[f"{name} {preset}"] = {key: value for key, value in own.items() if defaults.get(key, ...) != value}
    return found


def main():
    """One entry on each line."""
    sections = []
    for part in (names, commands, recipes):
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part().items()]
        sections.append(f' "{part.__name__}": {{\n' + ",\n".join(lines) + "\n }")
    print("{\n" + ",\n".join(sections) + "\n}")


if __name__ == "__main__":
    main()
