"""The API reference: each public name's signature and docstring, set into the pages of examples in docs/reference/.

python tools/reference.py [TEXT]   lists what lacks help or an example, for the names or modules that contain TEXT

A docstring explains a parameter in an indented line such as `seed: Fixes the order.`, under a heading such as `Args:`.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import trainlab

PAGES = Path(__file__).resolve().parent.parent / "docs" / "reference"
_HEADING = re.compile(r"^## `(tl\.[\w.]+)`\n", re.MULTILINE)
_ENTRY = re.compile(r"^    (\*{0,2}\w+): (\S.*(?:\n        .*)*)", re.MULTILINE)


def public(namespace: ModuleType = trainlab, prefix: str = "tl") -> Iterator[tuple[str, Any]]:
    """Each public name, such as `tl.audio.read_audio`, with its value."""
    for name in namespace.__all__:
        if inspect.ismodule(value := getattr(namespace, name)):
            yield from public(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def _is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("trainlab")


def members(value: Any) -> dict[str, Any]:
    """The public methods and properties that trainlab gives a class."""
    bases = filter(_is_ours, reversed(value.__mro__)) if inspect.isclass(value) else ()
    names = [name for base in bases for name in vars(base) if not name.startswith("_") or name == "__call__"]
    found = {name: getattr(value, name) for name in names}
    kinds = property, functools.cached_property
    return {
        name: one for name, one in found.items() if (inspect.isroutine(one) and _is_ours(one)) or isinstance(one, kinds)
    }


def _parameters(value: Any) -> list[inspect.Parameter]:
    try:
        return [one for one in inspect.signature(value).parameters.values() if one.name != "self"]
    except (TypeError, ValueError):  # a constant, a property or an exception
        return []


def docstring(value: Any, member: str | None = None) -> str:
    """The docstring of a name or of its member, with the help for any parameter that only a base class explains."""
    owners = [*filter(_is_ours, value.__mro__)] if inspect.isclass(value) else [value]
    found = [getattr(owner, member, None) for owner in owners] if member else owners
    texts = [inspect.cleandoc(one.__doc__) for one in found if one is not None and one.__doc__] or [""]
    if texts[0].startswith(f"{getattr(value, '__name__', '')}("):  # a dataclass makes that one up
        return ""
    own = {name.lstrip("*") for name, _ in _ENTRY.findall(texts[0])}
    inherited = {name: words for text in reversed(texts[1:]) for name, words in _ENTRY.findall(text)}
    names = [one.name for one in _parameters(found[0]) if one.name in inherited.keys() - own]
    heading = "\n\nArgs:" if names and not own else ""
    return texts[0] + heading + "".join(f"\n    {name}: {inherited[name]}" for name in names)


def _examples() -> dict[str, str]:
    parts = [_HEADING.split(page.read_text("utf-8"))[1:] for page in sorted(PAGES.glob("*.md"))]
    return {name: text for own in parts for name, text in zip(own[::2], own[1::2], strict=True)}


def gaps_in(name: str, value: Any) -> Iterator[str]:
    """What the docstrings of a function or a class leave unexplained."""
    for member, one in {None: value, **members(value)}.items():
        title, text = f"{name}.{member}" if member else name, docstring(value, member)
        explained = {entry.lstrip("*") for entry, _ in _ENTRY.findall(text)}
        where = getattr(getattr(one, "fget", one), "__module__", "")
        if not text:
            yield f"{where}: {title} has no docstring"
        if missing := [parameter.name for parameter in _parameters(one) if parameter.name not in explained]:
            yield f"{where}: {title} does not explain {', '.join(missing)}"


def gaps() -> list[str]:
    """Every public parameter with no help, and every public name with no example."""
    examples, names = _examples(), dict(public())
    found = [f"docs/reference: {name} is not public" for name in examples.keys() - names.keys()]
    for name, value in names.items():
        found += gaps_in(name, value) if callable(value) else []
        if not re.search(rf"```python\n(?:(?!```).)*\b{name.rpartition('.')[2]}\b", examples.get(name, ""), re.DOTALL):
            found.append(f"docs/reference: {name} has no example that uses it")
    return found


def _described(name: str, value: Any, text: str) -> str:
    plain = [one.replace(annotation=one.empty) for one in _parameters(value)]
    arguments = re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(plain)))
    signature = f"`{name}{arguments if callable(value) else ''}`{{.signature}}"
    text = _ENTRY.sub(lambda entry: f"- `{entry[1]}`: {' '.join(entry[2].split())}", text)
    return f"{signature}\n\n" + re.sub(r"^(\w[\w ,']*):\n(?=- )", r"**\1**\n\n", text, flags=re.MULTILINE)


def with_docstrings(page: str) -> str:
    """A page of examples, with each name's docstring above its example and its methods below."""
    names, (start, *parts) = dict(public()), _HEADING.split(page)
    for name, example in zip(parts[::2], parts[1::2], strict=True):
        start += f"## `{name}`\n\n"
        if callable(value := names[name]):
            start += _described(name, value, docstring(value)) + "\n"
        start += example
        for member, one in members(value).items():
            title = f"{name.rpartition('.')[2]}.{member}"
            start += f"\n### `{title}`\n\n{_described(title, one, docstring(value, member))}\n\n"
    return start


if __name__ == "__main__":
    sys.exit("\n".join(gap for gap in gaps() if "".join(sys.argv[1:]) in gap) or 0)
