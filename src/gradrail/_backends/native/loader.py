"""Loads the optional C extension and introduces it to torch."""

from __future__ import annotations

import ctypes

from gradrail._base.torch_internals import TORCH_LIBRARY, extension_hooks

_OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


def _find_openmp() -> tuple[int, ...]:
    """The entry points of the OpenMP runtime that torch is linked to, or zeros."""
    try:
        # A look-up through torch's own library searches its dependencies and nothing else.
        library = ctypes.CDLL(TORCH_LIBRARY)
        functions = [getattr(library, name) for name in _OPENMP_FUNCTIONS]
    except (OSError, AttributeError):
        return (0, 0, 0)
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def _load() -> tuple[str | None, str]:
    """Why the extension is missing, if it is, and otherwise how it will run."""
    openmp = _find_openmp()
    try:
        import gradrail._backends.native._kernels as kernels

        kernels.setup(extension_hooks(), openmp)
    except (ImportError, AttributeError, TypeError) as error:
        return (
            f"the C extension is not built or cannot be loaded ({error}); "
            f"install a C compiler and reinstall gradrail"
        ), ""
    threads = "torch's threads" if all(openmp) else "one thread (torch's OpenMP was not found)"
    return None, f"{kernels.choose_simd()} kernels on {threads}"


MISSING, DESCRIPTION = _load()
