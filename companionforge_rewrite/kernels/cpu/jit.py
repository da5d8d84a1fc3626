"""How kernels are compiled, and cached on disk.

Compiled code reports bad input by returning the row at fault, and Python raises the error:
Numba leaks the arrays that are alive when it raises. Hot loops index by unsigned integers, which
spares them Numba's handling of negative ones.
"""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy.typing as npt
from numba.core import caching, event, serialize

Array = npt.NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()

# Compiled code calls this as it returns an array. A pending Ctrl-C would be raised in it, where
# Numba leaks the array and raises SystemError. It is a memo already, and this one runs no Python.
serialize._numba_unpickle = functools.cache(serialize._numba_unpickle)


def entry(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    dispatcher: Any = numba.njit(function, nogil=True, **_OPTIONS)
    with contextlib.suppress(RuntimeError):  # no folder is writable, so each process compiles
        dispatcher._cache = _Cache(function)  # type: ignore[no-untyped-call]
    return cast(Function, dispatcher)


def native(function: Function, **options: Any) -> Function:
    """Compile a function that only compiled code calls. It is cached as part of its callers."""
    options |= _OPTIONS | {"no_cpython_wrapper": True}
    return cast(Function, numba.njit(function, **options))


def inline(function: Function) -> Function:
    """As `native`, for the body of a hot loop. It may neither make nor return an array.

    It then need not count references to those that it is given, which takes atomic instructions.
    """
    return native(function, forceinline=True, _nrt=False)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a function by its LLVM IR. `definition` maps argument types to (signature, emit)."""
    return cast(Callable[..., Any], numba.extending.intrinsic(prefer_literal=True)(definition))


class _Cache(caching.FunctionCache):
    """Numba's cache, with each compiled function in a file that is named after all it depends on.

    Numba's own names miss an edit to a callee in another module, and two processes that compile
    different signatures at once can both claim the same one.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        target = context.codegen().magic_tuple()
        checked = numba.config.BOUNDSCHECK  # type: ignore[attr-defined]
        identity = repr((_SOURCES, signature, target, checked, numba.__version__))
        name = f"{self._impl.filename_base}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        # Numba holds its compiler lock from here until it has saved what it did not find.
        self._cache_file = caching.IndexDataCacheFile(self.cache_path, name, _SOURCES)
        return super().load_overload(signature, context)  # type: ignore[no-untyped-call]


class _CompileNotice(event.Listener):
    """Explains the wait, once, when a kernel is not in the cache."""

    given = False

    def on_start(self, compilation: Any) -> None:
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        if not self.given and module.startswith(f"{__package__}."):
            self.given = True
            print("companionforge: compiling kernels, which takes some seconds", file=sys.stderr)

    def on_end(self, compilation: Any) -> None:
        """Numba requires this method."""


event.register("numba:compile", _CompileNotice())
