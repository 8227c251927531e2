"""A table: a set of columns that have the same rows and grow together."""

import cython

from probelink.columns import types
from probelink.columns.arrays import allocate_column, allocate_columns
from probelink.columns.types import I32s, i64
from probelink.errors import ProbelinkError

MAX_ROWS = 0x7FFF_0000  # row indexes are stored in 32-bit columns
ITEM_FORMATS: dict[object, str] = {
    types.U8s: "B",
    types.U16s: "H",
    types.I32s: "i",
    types.U32s: "I",
    types.I64s: "q",
    types.U64s: "Q",
}


def get_fields(cls: type) -> dict[str, object]:
    """Return the annotation of each field of `cls` and its bases."""
    # A compiled class is a static type, whose `__annotations__` is visible only in its dictionary.
    annotations = [vars(base).get("__annotations__") or getattr(base, "__annotations__", {}) for base in cls.__mro__]
    return {name: annotation for fields in annotations for name, annotation in fields.items()}


def get_item_format(annotation: object) -> str | None:
    """Return the `struct` format of a column type or of an alias of one, or None for any other annotation."""
    while annotation is not None and annotation not in ITEM_FORMATS:
        annotation = getattr(annotation, "__value__", None)
    return ITEM_FORMATS.get(annotation)


def copy_nonzero_items(destination: I32s, source: I32s, count: i64) -> None:
    for row in range(count):
        if source[row]:
            destination[row] = source[row]


@cython.cclass
class Table:
    """The base of all tables. A subclass declares its columns by annotation.

    Row 0 is the null row, and new rows are zero.
    """

    count: i64
    capacity: i64
    column_formats: dict[str, str]  # the `struct` format of each column that is not sparse

    def __init__(self, capacity: int = 0) -> None:
        self.count = 1
        self.capacity = capacity + 1
        formats = {name: get_item_format(annotation) for name, annotation in get_fields(type(self)).items()}
        sparse_columns = self.list_sparse_columns()
        self.column_formats = {name: item for name, item in formats.items() if item and name not in sparse_columns}
        for name, column in self.allocate_dense_columns(self.capacity).items():
            setattr(self, name, column)
        for name in sparse_columns:
            setattr(self, name, allocate_column("i", self.capacity, 0))

    def list_sparse_columns(self) -> tuple[str, ...]:
        """Return the names of the `I32s` columns that few rows use. Their pages are allocated on first write."""
        return ()

    def get_growth_quarters(self) -> int:
        """Return the capacity to allocate when the table grows, in quarters of the required row count."""
        return 5

    def allocate_dense_columns(self, expected_rows: int) -> dict[str, memoryview]:
        columns = allocate_columns(list(self.column_formats.values()), self.capacity, expected_rows)
        return dict(zip(self.column_formats, columns, strict=True))

    def reserve(self, row_count: int) -> None:
        """Reserve capacity for `row_count` more rows. This may replace the columns, so no kernel may be running."""
        required = self.count + row_count
        if required > MAX_ROWS:
            raise ProbelinkError(f"the input is too large: table {type(self).__name__} is limited to {MAX_ROWS:,} rows")
        if required <= self.capacity:
            return
        self.capacity = max(required * self.get_growth_quarters() // 4 + 1024, 2 * self.capacity)
        for name, column in self.allocate_dense_columns(required).items():
            column[: self.count] = memoryview(getattr(self, name))[: self.count]
            setattr(self, name, column)
        for name in self.list_sparse_columns():
            column = allocate_column("i", self.capacity, 0)
            copy_nonzero_items(column, getattr(self, name), self.count)
            setattr(self, name, column)

    def extend(self, row_count: int) -> int:
        """Append `row_count` rows, and return the index of the first."""
        if self.count + row_count > self.capacity:
            self.reserve(row_count)
        self.count += row_count
        first_row: int = self.count - row_count
        return first_row
