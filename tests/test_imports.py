"""The structure of the import graph that import-linter's contracts do not cover."""

import graphlib
import re

import grimp

from tests.support.processes import PROJECT_ROOT


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph("cytoserve", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("cytoserve.errors") < order.index("cytoserve.cli.main")


def test_benchmarks_import_only_support_package_of_tests():
    sources = (path.read_text() for path in (PROJECT_ROOT / "benchmarks").rglob("*.py"))
    packages = {name for source in sources for name in re.findall(r"(?m)^\s*(?:from|import) (tests\.?\w*)", source)}
    assert packages == {"tests.support"}
