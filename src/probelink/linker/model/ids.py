"""The index types of the tables in `tables.py`.

Every entity in a link is a row index in one table, and index 0 is the null row. A compiled kernel represents a scalar
index as a 64-bit integer, and stores a column or a list of indexes as 32-bit integers.
"""

from probelink.columns.types import I32s, i64

type ObjectId = i64
type InputSymbolId = i64
type SymbolId = i64
type SectionKindId = i64
type SectionId = i64
type AtomId = i64
type RelocId = i64
type UnwindId = i64
type Referent = i64  # the referent of a relocation: a SymbolId if positive, or else a negated AtomId

type ObjectIds = I32s
type InputSymbolIds = I32s
type SymbolIds = I32s
type SectionKindIds = I32s
type SectionIds = I32s
type AtomIds = I32s
type RelocIds = I32s
type UnwindIds = I32s
type Referents = I32s
