"""Rules of the package's layout that ruff and import-linter cannot state."""

import ast
import graphlib
import importlib.util
import re
from collections import Counter
from pathlib import Path

import grimp
from interface import exported

import trainlab as tl

PACKAGE = Path(tl.__file__).parent
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path.name != "_modidx.py"}


def nodes(kind, below=""):
    for path, tree in TREES.items():
        if path.is_relative_to(PACKAGE / below):
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def imports(below=""):
    """Each import as (file, module, name)."""
    for path, node in nodes(ast.Import | ast.ImportFrom, below):
        if isinstance(node, ast.Import):
            yield from ((path, alias.name, None) for alias in node.names)
        else:
            package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((path, module, alias.name) for alias in node.names)


def test_recipes_import_only_public_names():
    public = set(exported(tl))
    recipes = [path.parent.name for path in Path(tl.__file__).parent.glob("recipes/*/recipe.py")]
    assert len(recipes) == 6
    for recipe in recipes:
        used = {f"{module}:{name}" for _, module, name in imports(f"recipes/{recipe}") if module.startswith("trainlab")}
        if "trainlab:None" in used:  # It imports the package as `tl`.
            attributes = (node for _, node in nodes(ast.Attribute, f"recipes/{recipe}"))
            used |= {f"trainlab:{node.attr}" for node in attributes if getattr(node.value, "id", None) == "tl"}
            used.remove("trainlab:None")
        from_outside = {path for path in used if not path.startswith(f"trainlab.recipes.{recipe}.")}
        assert "trainlab:Recipe" in from_outside and from_outside <= public, from_outside - public


def test_no_modules_import_each_other():
    graph = grimp.build_graph("trainlab", cache_dir=None)
    imported = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imported).static_order())  # which raises on a cycle
    assert (
        order.index("trainlab.recipe_kit.registry") < order.index("trainlab.run") < order.index("trainlab.trainer.api")
    )


def test_sql_is_in_the_store():
    statement = re.compile(r"\b(SELECT|DELETE FROM|REPLACE INTO|UPDATE \w+ SET|CREATE TABLE|ORDER BY)\b")
    files = {path for path, node in nodes(ast.Constant) if statement.search(str(node.value))}
    files |= {path for path, module, _ in imports() if module == "sqlite3"}
    assert {path.parent.name for path in files} == {"store"}, files


def test_no_two_classes_share_a_name():
    counts = Counter(node.name for _, node in nodes(ast.ClassDef))
    assert "Engine" in counts and [name for name, count in counts.items() if count > 1] == []


def test_no_mock_ships():
    assert [path for path, module, _ in imports() if module.startswith("unittest")] == []
