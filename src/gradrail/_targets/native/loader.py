"""Loads the optional C extension and introduces it to torch."""

from __future__ import annotations

import ctypes
import sysconfig

from gradrail._base.torch_internals import BUMP_VERSION, TORCH_LIBRARY, extension_hooks
from gradrail._targets.native.headers import find_layout


def _find_functions(*names: str) -> tuple[int, ...]:
    """The addresses of functions in torch's libraries or those that it is linked to, or zeros."""
    try:
        # A look-up through torch's own library searches its dependencies and nothing else.
        library = ctypes.CDLL(TORCH_LIBRARY)
        functions = [getattr(library, name) for name in names]
    except (OSError, AttributeError):
        return (0,) * len(names)
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


OPENMP = _find_functions("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


def _find_vector_function(name: str, is_wide: int, is_double: int) -> int:
    """One of SLEEF's, which torch contains. `u10` stands for an error of 1.0 in the last place."""
    lanes = 8 * (1 + is_wide) // (1 + is_double)
    kind = "d" if is_double else "f"
    return _find_functions(f"Sleef_{name}{kind}{lanes}_u10{'avx512f' if is_wide else 'avx2'}")[0]


def shortcuts() -> tuple[int, ...]:
    """Where the extension may read a tensor's header and bump its version without Python."""
    return (*find_layout(), *_find_functions(BUMP_VERSION))


def _load() -> tuple[str | None, str]:
    """Why the extension is missing, if it is, and otherwise how it will run."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "free-threaded Python gets no C extension; use the standard build for its speed", ""
    try:
        import gradrail._targets.native._kernels as kernels

        kernels.setup(extension_hooks(), shortcuts(), OPENMP)
        kernels.borrow(_find_vector_function)
    except (ImportError, AttributeError, TypeError) as error:
        return (
            f"the C extension is not built or cannot be loaded ({error}); "
            f"install a C compiler and reinstall gradrail"
        ), ""
    threads = "torch's threads" if all(OPENMP) else "one thread (torch's OpenMP was not found)"
    return None, f"{kernels.choose_simd()} kernels on {threads}"


MISSING, DESCRIPTION = _load()
