"""Rules of the design that import-linter cannot state."""

import ast

import pytest

from fedsap_app.common.files import PACKAGE
from fedsap_app.config.registry import METHODS, Traits, load_method, traits_of

SOURCES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
}


def files_with(test):
    return {name for name, tree in SOURCES.items() if any(map(test, ast.walk(tree)))}


def decides_by_a_methods_name(node):
    if not isinstance(node, ast.Compare | ast.MatchValue):
        return False
    texts = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return bool(texts & set(METHODS) or names & {"BASELINE", "DEFAULT"})


def test_nothing_decides_by_a_methods_name():
    assert decides_by_a_methods_name(ast.parse("method in ('local', other)", mode="eval").body)
    assert files_with(decides_by_a_methods_name) == set()


def test_a_method_reads_its_options_and_no_other_setting():
    def reads_a_setting(node):
        return isinstance(node, ast.Attribute) and getattr(node.value, "attr", "") == "settings"

    readers = {name for name in files_with(reads_a_setting) if name.startswith("methods/")}
    assert readers == {"methods/method.py"}


def test_one_package_imports_what_flower_and_ray_do_not_make_public():
    public = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy", "ray"}

    def is_private(node):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        modules += [node.module] if isinstance(node, ast.ImportFrom) else []
        return any(name.split(".")[0] in ("flwr", "ray") for name in set(modules) - public)

    assert {name.rpartition("/")[0] for name in files_with(is_private)} == {"federation/flower"}


def test_only_the_strategy_writes_its_fields():
    def writes_one(node):
        is_write = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        return is_write and "strategy" in ast.unparse(node.value).split(".")

    assert any(map(writes_one, ast.walk(ast.parse("self.strategy.progress.round = 1"))))
    assert files_with(writes_one) == set()


@pytest.mark.parametrize("method", METHODS)
def test_a_built_in_class_has_the_traits_that_are_read_from_its_source(method):
    assert vars(traits_of(method)) == vars(Traits.of(load_method(method)))
