"""The annotations that become C types in a compiled kernel. In an uncompiled kernel they are Python types.

Scalars are `i64` unless they must wrap around, so that C and Python arithmetic agree. `u64` is for hashes and bit
patterns, which are masked with `MASK64` wherever they could overflow.
"""

type u8 = int
type u16 = int
type u32 = int
type u64 = int
type i32 = int
type i64 = int
type f32 = float
type f64 = float

type Bytes = memoryview  # read-only, so it also accepts `bytes` and read-only mappings
type U8s = memoryview
type U16s = memoryview
type U32s = memoryview
type U64s = memoryview
type I32s = memoryview
type I64s = memoryview
type F32s = memoryview[float]
type F64s = memoryview[float]

MASK32 = 0xFFFF_FFFF
MASK64 = 0xFFFF_FFFF_FFFF_FFFF
