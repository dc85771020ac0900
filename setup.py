"""Builds the optional C extension. Everything else is in pyproject.toml."""

import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("src/gradrail/_targets/native/csrc")
# Level 1 builds in a tenth of the time and gives slow loops, which suits a test of the build.
LEVEL = os.environ.get("GRADRAIL_OPTIMIZATION", "3")


class BuildKernels(build_ext):
    """Adds the flags that vectorize the loops. SIMD is chosen at run time, so none names a CPU."""

    def build_extension(self, ext: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = ["/O2", "/std:c11"]
        else:
            ext.extra_compile_args = [f"-O{LEVEL}", "-std=gnu11", "-fno-math-errno"]
            ext.extra_compile_args += ["-fvisibility=hidden"]
            ext.extra_compile_args += ["-fno-plt"]  # each leaf takes several calls into Python
            ext.extra_compile_args += ["-g1"]  # tracking variables would take a third of the build
            ext.libraries = ["m"]
        super().build_extension(ext)


kernels = Extension(
    "gradrail._targets.native._kernels",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.iterdir() if path.suffix != ".c"),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    py_limited_api=True,
    optional=True,
)

# Free-threaded Python has no limited API, and the kernels rely on the GIL while they scan tensors.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()
else:
    setup(
        ext_modules=[kernels],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
