"""Ctrl-C during a kernel must raise `KeyboardInterrupt`.

Numba calls a Python function to box each array that a kernel returns. A pending signal is handled inside that call,
whose failure Numba does not check, so the caller gets `SystemError`. Kernels therefore return only scalars.
"""

import _thread
import ast
import operator
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gapmix as gm
from gapmix.autoregressive import histogram_kernels, tree_kernels

KERNEL_DECORATORS = {"kernel", "noalloc_kernel"}
SCALAR_TYPE_NAMES = {"bool", "int", "float", "tuple"}


@pytest.fixture
def default_interrupt_handler():
    """Make SIGINT raise `KeyboardInterrupt`, even in a process that was started with the signal ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def wrap_with_pending_interrupt(kernel):
    """Return a function that runs `kernel` while SIGINT is pending, as if Ctrl-C were pressed during the call."""

    def call_kernel(*arguments, **keywords):
        bound_kernel = partial(kernel, *arguments, **keywords)
        bound_kernel()  # Compiles the kernel, which runs Python code.
        # `map` makes both calls from C, so no bytecode can handle the signal between them.
        return list(map(operator.call, [_thread.interrupt_main, bound_kernel]))[1]

    return call_kernel


@pytest.mark.usefixtures("default_interrupt_handler")
@pytest.mark.parametrize(
    ("module", "kernel_name"),
    [
        (tree_kernels, "grow_tree"),
        (tree_kernels, "find_leaves"),
        (histogram_kernels, "select_histogram_nodes"),
        (histogram_kernels, "fill_histograms"),
        (histogram_kernels, "group_leaves"),
        (histogram_kernels, "sample_bins"),
    ],
)
def test_joint_model_raises_keyboard_interrupt_during_kernel(module, kernel_name, monkeypatch):
    X = np.random.default_rng(0).normal(size=(100, 3))
    monkeypatch.setattr(module, kernel_name, wrap_with_pending_interrupt(getattr(module, kernel_name)))
    with pytest.raises(KeyboardInterrupt):
        gm.JointModel(1, n_jobs=1, random_state=0).fit(X).sample(10)


def iter_kernel_definitions():
    """Yield the syntax tree of every kernel in the package that Python code can call."""
    for path in Path(gm.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef) and KERNEL_DECORATORS & set(map(ast.unparse, node.decorator_list)):
                yield node


@pytest.mark.slow
def test_kernels_are_annotated_to_return_only_scalars():
    names_by_kernel = [
        (definition.name, {node.id for node in ast.walk(definition.returns) if isinstance(node, ast.Name)})
        for definition in iter_kernel_definitions()
    ]
    assert names_by_kernel
    assert [kernel_name for kernel_name, type_names in names_by_kernel if not type_names <= SCALAR_TYPE_NAMES] == []
