"""Who may import whom."""

import ast
import graphlib
import re

from harness import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("xops", "interop")
    for path in ROOT.glob(f"{package}/**/*.py")
}


def imports(path):
    """Inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for alias in node.names:
                module = f"{node.module}.{alias.name}"
                yield module if module in FILES else node.module


IMPORTS = {name: set(imports(path)) for name, path in FILES.items()}


def importers(package):
    return {name for name, found in IMPORTS.items() if package in {m.split(".")[0] for m in found}}


def test_xops_imports_one_module_of_interop():
    found = {
        (name, module)
        for name in importers("interop")
        for module in IMPORTS[name]
        if name.startswith("xops") and module.startswith("interop") and module != "interop._extend"
    }
    # The package itself is only passed on, as `xops.interop`.
    assert found == {("xops", "interop")}


def test_there_are_no_import_cycles():
    order = graphlib.TopologicalSorter(IMPORTS).static_order()
    assert set(order) >= set(FILES)


def test_one_function_chooses_the_path():
    paths = {"interop._cpu", "interop._device", "interop._jit"}
    users = {name for name, found in IMPORTS.items() if len(found & paths) > 1}
    assert users == {"interop._dispatch", "interop._rehearsal"}
    readers = [
        (name, node.name)
        for name, path in FILES.items()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and "device_path_on_cpu" in ast.unparse(node)
    ]
    assert readers == [("interop._dispatch", "choose_path")]


def test_only_the_bucketing_module_takes_views_of_a_tensor_apart():
    users = [n for n, p in FILES.items() if re.search(r"\.(last|last_start)\b", p.read_text())]
    assert users == ["xops._buckets"]


def test_interop_knows_no_op_and_each_framework_has_one_adapter():
    def folders(package):
        return {FILES[name].parent.relative_to(ROOT).as_posix() for name in importers(package)}

    assert not any(name.startswith("interop") for name in importers("xops"))
    assert folders("torch") == {"interop/_adapters/torch"}
    assert folders("paddle") == {"interop/_adapters/paddle"}
    assert folders("tensorflow") == {"interop/_adapters/tensorflow"}
