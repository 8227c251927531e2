"""The signing schemas of arm64e: the key and the discriminator with which dyld signs a pointer."""

from typing import NamedTuple

KEY_NAMES = ("IA", "IB", "DA", "DB")
AUTH_BIT, SCHEMA_SHIFT, SCHEMA_WIDTH = 1 << 63, 32, 19  # the position of the schema in a chained pointer


class SigningSchema(NamedTuple):
    key: int  # an index into KEY_NAMES
    has_address_diversity: bool
    discriminator: int

    def __str__(self):
        diversity = "address diversity" if self.has_address_diversity else "no address diversity"
        return f"key {KEY_NAMES[self.key]}, {diversity} and discriminator {self.discriminator:#x}"

    def encode_bits(self):
        return self.key << 17 | self.has_address_diversity << 16 | self.discriminator


FUNCTION_POINTER_SCHEMA = SigningSchema(KEY_NAMES.index("IA"), False, 0)
AUTH_GOT_SCHEMA = FUNCTION_POINTER_SCHEMA._replace(has_address_diversity=True)


def decode_schema(bits):
    """Decode the low SCHEMA_WIDTH bits of `bits`. From bit 0, they are discriminator:16, addrDiv:1 and key:2."""
    return SigningSchema(bits >> 17 & 3, bool(bits >> 16 & 1), bits & 0xFFFF)
