from collections.abc import Callable
from typing import Any, Protocol

class _Decorator(Protocol):
    def __call__[T](self, definition: T) -> T: ...

class _GilState(_Decorator, Protocol):
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: Any) -> None: ...

nogil: _GilState
gil: _GilState
cfunc: _Decorator
ccall: _Decorator
inline: _Decorator
cclass: _Decorator
final: _Decorator
boundscheck: Callable[[bool], _Decorator]
