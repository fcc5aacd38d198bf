"""The structure of the package. `lint-imports` checks its layers."""

import graphlib

import pytest


def test_no_files_import_one_another_in_a_circle():
    """Imports inside functions count. Those under TYPE_CHECKING never run, and do not."""
    grimp = pytest.importorskip("grimp", reason="it comes with import-linter")
    graph = grimp.build_graph("hlo_tools", exclude_type_checking_imports=True, cache_dir=None)
    imports = {file: graph.find_modules_directly_imported_by(file) - {file} for file in graph.modules}
    assert "hlo_tools.platforms.registry" in imports["hlo_tools"]  # from inside a function
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError lists the files
