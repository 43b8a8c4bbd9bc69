"""Removes work that Triton's interpreter repeats or throws away. No result changes.

These patches touch Triton's internals, so they are left out if those are not as expected.
"""

import dataclasses
import functools
import sys


def speed_up():
    """Call once in a process, after importing `liger_ops`. Does nothing if kernels are compiled."""
    interpreter = sys.modules.get("triton.runtime.interpreter")
    needed = ("_patch_lang", "_LangPatchScope", "_get_np_dtype", "interpreter_builder")
    if not all(hasattr(interpreter, name) for name in needed):
        return
    if not interpreter.triton.knobs.runtime.interpret:
        return
    _skip_unread_overflow_checks(interpreter.interpreter_builder)
    _patch_the_language_once(interpreter)
    _cache_types(interpreter)


def _skip_unread_overflow_checks(builder):
    """Integer arithmetic is done again in 64 bits, for an assert that only debug mode makes."""
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_the_language_once(interpreter):
    """The interpreter patches all of triton.language on each launch and each call of a helper.

    It also undoes that after a launch, for the compiler, which never runs in this process.
    """
    patch = functools.cache(interpreter._patch_lang)

    def patch_for_good(function):
        patch(function)
        return interpreter._LangPatchScope()  # which has nothing to undo

    interpreter._patch_lang = patch_for_good


def _cache_types(interpreter):
    """Every operation builds and validates its result's type and shape from the start."""
    tl, numpy_dtype = interpreter.tl, interpreter._get_np_dtype
    init_block_type, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_dtypes, block_types, tensors = {}, {}, {}

    def cached_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    def cached_init_block_type(self, element_ty, shape):
        key = (element_ty.name, type(shape), *[getattr(size, "value", size) for size in shape])
        if key not in block_types:
            init_block_type(self, element_ty, shape)
            block_types[key] = dict(vars(self))
        vars(self).update(block_types[key])

    def cached_init_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self), handle=None)
        vars(self).update(tensors[type.name], handle=handle)

    interpreter._get_np_dtype = cached_numpy_dtype
    tl.block_type.__init__ = cached_init_block_type
    tl.tensor.__init__ = cached_init_tensor
