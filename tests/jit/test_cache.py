import ast
import importlib
import os
import pkgutil
import runpy
from pathlib import Path
from types import ModuleType

import pytest
from numba.core import caching
from numba.core.dispatcher import Dispatcher

import gapmix
from gapmix.jit import simd
from gapmix.trees import node_format


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Return a function that writes a kernel module and returns its kernel, as a new process would see it."""
    monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(caching.config, "CACHE_LOCATOR_CLASSES", "")
    path = tmp_path / "example_kernels.py"

    def write_and_load(offset):
        path.write_text(
            f"from gapmix.jit.decorators import kernel\n@kernel\ndef add_offset(x):\n    return x + {offset}\n"
        )
        os.utime(path, (offset, offset))
        return runpy.run_path(str(path), run_name=__name__)["add_offset"]

    return write_and_load


def test_kernel_cache_stores_each_signature(load_kernel):
    compiled = load_kernel(1)
    assert (compiled(1), compiled(0.5)) == (2, 1.5)
    cached = load_kernel(1)
    assert (cached(0.5), cached(1)) == (1.5, 2)
    assert cached.stats.cache_hits.total() == 2


def test_kernel_cache_is_not_stale_after_failed_write(load_kernel, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    assert load_kernel(1)(1.0) == 2
    with monkeypatch.context() as patch:
        patch.setattr(caching.IndexDataCacheFile, "_save_data", raise_disk_full)
        assert load_kernel(2)(1.0) == 3
    assert load_kernel(2)(1.0) == 3


def test_kernel_cache_rebuilds_corrupt_file(load_kernel, tmp_path):
    load_kernel(1)(1.0)
    (cache_file,) = (tmp_path / "cache").rglob("*.nbc")
    cache_file.write_bytes(cache_file.read_bytes()[:100])
    assert load_kernel(1)(1.0) == 2
    cached = load_kernel(1)
    assert cached(1.0) == 2
    assert cached.stats.cache_hits.total() == 1


def list_imported_names(module):
    statements = ast.parse(Path(module.__file__).read_text(encoding="utf-8")).body
    imports = [statement for statement in statements if isinstance(statement, ast.Import | ast.ImportFrom)]
    return {alias.asname or alias.name for statement in imports for alias in statement.names}


def is_from_library(value):
    if isinstance(value, ModuleType):
        return not value.__name__.startswith("gapmix")
    return isinstance(value, type) and value.__module__ == "numpy"


@pytest.mark.slow
def test_kernels_depend_only_on_their_module_and_simd():
    """The cache is invalidated only by changes to the kernel's own file and to `simd`. `node_format` is frozen."""
    n_kernels = 0
    for module_info in pkgutil.walk_packages(gapmix.__path__, "gapmix."):
        if module_info.name.endswith("__main__"):
            continue
        module = importlib.import_module(module_info.name)
        for kernel in vars(module).values():
            if not isinstance(kernel, Dispatcher) or kernel.py_func.__module__ != module.__name__:
                continue
            n_kernels += 1
            assert module.__name__.endswith("kernels")
            assert kernel.targetoptions["nogil"]
            assert not kernel.py_func.__closure__
            for name in set(kernel.py_func.__code__.co_names) & list_imported_names(module):
                value = getattr(module, name)
                is_allowed = any(value is getattr(allowed, name, None) for allowed in (simd, node_format))
                assert is_allowed or is_from_library(value), (module.__name__, name)
    assert n_kernels > 15
