"""Maps x86_64 images into the Python process, so that they can call the libraries that it has loaded."""

import ctypes
import mmap

from testkit.loader.memory import parse_protection


class InProcessMemory:
    """An anonymous mapping of `size` bytes from `image_region_start`, which receives the segments of images."""

    def __init__(self, size):
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.image_region_start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))

    def map(self, address, size, protection, content):
        assert 0 <= address - self.image_region_start <= len(self._pages) - size, f"{address:#x} is not in the mapping"
        ctypes.memmove(address, content, len(content))
        arguments = ctypes.c_void_p(address), ctypes.c_size_t(size), parse_protection(protection)
        assert ctypes.CDLL(None).mprotect(*arguments) == 0
