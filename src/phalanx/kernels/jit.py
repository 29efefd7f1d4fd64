"""How kernels are compiled, and the types they share."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.int64]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Sums may be reordered so that they vectorise. NaN and infinity keep their meaning, because
# screening depends on them.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}}


def kernel(function: _Function) -> _Function:
    """Compile `function` on first use and cache the machine code on disk."""
    return _cached(function, nogil=False)


def threaded(function: _Function) -> _Function:
    """Like `kernel`, but other threads may run meanwhile."""
    return _cached(function, nogil=True)


def _cached(function: _Function, nogil: bool) -> _Function:
    compiled = numba.njit(nogil=nogil, **_OPTIONS)(function)
    # Raised where neither the package's folder nor the user's cache folder is writable.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(_Function, compiled)


def inline(function: _Function) -> _Function:
    """Compile `function` into the kernels that call it."""
    return cast(_Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def leaf(function: _Function) -> _Function:
    """Like `inline`, for a function that neither allocates nor returns an array.

    It then counts no references to its arguments, which in an inner loop would cost more than
    its work.
    """
    return cast(_Function, numba.njit(forceinline=True, _nrt=False, **_OPTIONS)(function))


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # read, keep close, data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(flag.type for flag in flags)])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *flags])

    return numba.void(array, index), generate


prefetch: Callable[[Array, Any], None] = intrinsic(_prefetch)
"""Inside a kernel: start loading `array[index]` into the cache, without waiting for it."""
