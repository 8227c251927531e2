"""`NamedTuple` without the imports of `typing` and `annotationlib`, which are a tenth of a short command's time."""

from collections import namedtuple
from functools import partial
lazy from collections.abc import Iterable

__all__ = ["NamedTuple", "create_named_tuples"]

TYPE_CHECKING = False
VALUE_FORMAT = 1  # annotationlib.Format.VALUE

if TYPE_CHECKING:
    from typing import NamedTuple
else:

    class NamedTupleMeta(type):
        def __new__(cls, name, bases, namespace):
            if not bases:  # `NamedTuple` itself
                return super().__new__(cls, name, bases, namespace)
            fields = list(namespace["__annotate_func__"](VALUE_FORMAT))
            defaults = [namespace.pop(field) for field in fields if field in namespace]
            return type(name, (namedtuple(name, fields, defaults=defaults),), {**namespace, "__slots__": ()})

    class NamedTuple(metaclass=NamedTupleMeta):
        """A base class that makes the annotated attributes of a class its fields. Fields with defaults come last."""


def create_named_tuples[Record: tuple[object, ...]](
    record_type: type[Record], rows: Iterable[tuple[object, ...]]
) -> list[Record]:
    """Return a `record_type` for each of `rows`, which have all its fields. Unlike `_make`, this runs no bytecode."""
    return list(map(partial(tuple.__new__, record_type), rows))
