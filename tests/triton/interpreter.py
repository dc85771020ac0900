"""Spares Triton's interpreter some work that changes no result."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def hasten():
    # It would test each integer sum for overflow and drop the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It would build its table of dtypes for each lookup. Pointers and blocks have no hash.
    look_up = interpreter._get_np_dtype
    remembered = functools.cache(look_up)
    interpreter._get_np_dtype = lambda x: remembered(x) if type(x) is tl.dtype else look_up(x)

    # It would patch the language again at each call within a kernel.
    patch_once = functools.cache(interpreter._patch_lang)

    def call(function, *args, **kwargs):
        patch_once(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
