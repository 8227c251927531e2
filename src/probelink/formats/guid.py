"""The function GUID that LLVM uses in profiles and pseudo probes."""

try:
    from _md5 import md5  # type: ignore[import-not-found]  # `hashlib` loads OpenSSL, which takes several milliseconds
except ImportError:  # the interpreter was built without its own hash functions
    from hashlib import md5


def compute_guid(name: bytes) -> int:
    """Return the low 64 bits of the MD5 digest of `name`."""
    return int.from_bytes(md5(name, usedforsecurity=False).digest()[:8], "little")
