"""How kernels are compiled and cached, and the few operations that numba lacks."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

from ..loading import SOURCES
from .seals import remove_damaged, seal

_OPTIONS = {"nogil": True, "error_model": "numpy"}  # and no fastmath, which would change the rounding
# numba's cache sees neither a change in what a kernel calls, nor that ComfyUI imports the pack under another name.
_VERSION = zlib.crc32(b"".join([__name__.encode(), *(path.read_bytes() for path in SOURCES)]))

FLOATS, INTEGERS = types.float32[::1], types.int64[::1]
Kernel = Callable[..., Any]


def kernel(*arguments: Any) -> Callable[[Kernel], Kernel]:
    """Compile a function at once, so that a failure shows before any step relies on it."""

    def compiled(function: Kernel) -> Kernel:
        function.__qualname__ += f"_{_VERSION:x}"
        dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
        # numba names a function's files after its module, its own name less any brackets, and its line.
        folder, name = Path(dispatcher.stats.cache_path), re.sub("[<>]", "", function.__qualname__)
        pattern = f"{Path(function.__code__.co_filename).stem}.{name}-*.nb[ic]"
        remove_damaged(folder.glob(pattern))
        dispatcher.compile(arguments)
        if dispatcher.stats.cache_misses:
            seal(folder.glob(pattern))
        dispatcher.disable_compile()
        result: Kernel = dispatcher
        return result

    return compiled


def inlined(function: Kernel) -> Kernel:
    """Mark a function that kernels inline. The constants that it is called with shape its code."""
    result: Kernel = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    return result


def _bit_cast(source: Any, target: Any) -> Kernel:
    def cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    result: Kernel = intrinsic(lambda typing, value: (target(source), cast))
    return result


def _to_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))


def _high_product(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    wide = type(arguments[0].type)(128)
    product = builder.mul(*(builder.zext(it, wide) for it in arguments))
    return builder.trunc(builder.lshr(product, wide(64)), arguments[0].type)


high_product: Kernel = intrinsic(lambda typing, a, b: (types.uint64(types.uint64, types.uint64), _high_product))
bits_of, float_of = _bit_cast(types.float32, types.int32), _bit_cast(types.int32, types.float32)
pointer: Kernel = intrinsic(lambda typing, address: (types.voidptr(types.int64), _to_pointer))
