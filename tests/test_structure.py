"""What lets a newcomer tell where a line belongs."""

import ast
import collections

from support import ROOT

SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for folder in ("ck_mlir", "dialects", "pipelines")
    for path in (ROOT / folder).rglob("*.py")
}
CENTRAL = ("Bench", "Graph", "Kernel", "Layout", "Pipeline", "Plan", "Problem", "Schedule", "Tensor", "Tile", "Trial")


def test_an_init_only_re_exports():
    def is_export(statement):
        if isinstance(statement, ast.Assign):
            return ast.unparse(statement.targets[0]) == "__all__"
        return isinstance(statement, ast.ImportFrom) or isinstance(getattr(statement, "value", None), ast.Constant)

    inits = {path: tree for path, tree in SOURCES.items() if path.endswith("__init__.py")}
    assert inits and [path for path, tree in inits.items() if not all(map(is_export, tree.body))] == []


def test_no_two_central_classes_share_a_name():
    homes = collections.defaultdict(list)
    for path, tree in SOURCES.items():
        for statement in tree.body:
            if isinstance(statement, ast.ClassDef) and statement.name in CENTRAL:
                homes[statement.name].append(path)
    assert homes["Kernel"] and {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
