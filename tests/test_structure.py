"""Keeps the source easy to find one's way in: a class name has one meaning, and imports form no circle."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

import backtrail

SOURCE = Path(backtrail.__file__).parent
DEMO_PROJECT = SOURCE / "demo" / "project"  # stands for a user's code


def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        if not path.is_relative_to(DEMO_PROJECT):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef):
                    files[node.name.lstrip("_")].append(path.relative_to(SOURCE).as_posix())
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("backtrail", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail("These files import each other: " + " -> ".join(reversed(error.args[1])))
