"""Verifies every function of loop IR that this process builds.

`tests/conftest.py` runs this file and puts its folder on PYTHONPATH, so that Python also runs it in each child process.
It wraps two functions when their modules are imported, and imports nothing of hlo_tools before then.
"""

import sys
from importlib.machinery import PathFinder


def verify_finished_functions(module):
    from hlo_tools.backend.loop_ir.verifier import verify, verify_calls

    finish, built = module.LoopBuilder.finish, {}

    def finish_and_verify(b, result=None):
        function = finish(b, result)
        verify(function)
        routines = b.kernel.routines if hasattr(b, "kernel") else {}
        built.update({(b.target, name): build() for name, build in routines.items() if (b.target, name) not in built})
        verify_calls([function], {name: built[b.target, name] for name in routines})
        return function

    module.LoopBuilder.finish = finish_and_verify


def verify_calls_in_modules(module):
    """For the calls that a tight loop makes to kernels, and those within the simulator."""
    from hlo_tools.backend.loop_ir.verifier import verify_calls

    render = module.module_text

    def verify_and_render(functions, inlined=None):
        defined = {**functions, **(inlined or {})}
        verify_calls(defined.values(), defined)
        return render(functions, inlined)

    module.module_text = verify_and_render


WRAPPERS = {
    "hlo_tools.backend.loop_ir.builder": verify_finished_functions,
    "hlo_tools.backend.llvm.render": verify_calls_in_modules,
}


class WrappingFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in WRAPPERS:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            WRAPPERS[name](module)

        spec.loader.exec_module = execute_and_wrap
        return spec


if not any(getattr(finder, "__name__", "") == "WrappingFinder" for finder in sys.meta_path):
    assert not WRAPPERS.keys() & sys.modules.keys(), "the backend was imported before it could be wrapped"
    sys.meta_path.insert(0, WrappingFinder)
