"""Reduces the import time of a command. Imports are half of the run time of a small link."""

import gc
import marshal
import os
import sys
from importlib import machinery  # importing a name from `machinery` would also import `warnings`
lazy from collections.abc import Sequence
lazy from types import CodeType

GC_ALLOCATION_THRESHOLD = 200_000  # more objects than any command's imports allocate, which are never garbage
PACKAGE_SUFFIX = "/__init__.py"
# A .pyc file (PEP 552) starts with four 32-bit fields: magic number, flags, source mtime and source size.
# The magic number is constant within a minor release of Python, which the cache tag in the file name identifies.
PYC_FLAGS_OFFSET = 4
PYC_HEADER_SIZE = 16
PYC_FIELD_MASK = 0xFFFF_FFFF
PYC_UNCHECKED_HASH = 1  # the flags of a file that is valid whatever the source is, as in the relocatable archive


class CachedBytecodeLoader(machinery.SourceFileLoader):
    """Loads an up-to-date .pyc file with fewer calls than its base class, which handles all other cases."""

    def get_code(self, fullname: str | None) -> CodeType | None:
        directory, _, file_name = self.path.rpartition("/")
        pyc_path = f"{directory}/__pycache__/{file_name.removesuffix('.py')}.{sys.implementation.cache_tag}.pyc"
        try:
            with open(pyc_path, "rb", buffering=0) as file:
                data = file.readall()
            fields = int.from_bytes(data[PYC_FLAGS_OFFSET:PYC_HEADER_SIZE], "little")
            if fields & PYC_FIELD_MASK != PYC_UNCHECKED_HASH:
                source_status = os.stat(self.path)
                if fields != (int(source_status.st_mtime) & PYC_FIELD_MASK) << 32 | source_status.st_size << 64:
                    return super().get_code(self.name)
        except OSError:
            return super().get_code(self.name)
        code: CodeType = marshal.loads(data[PYC_HEADER_SIZE:])
        return code


LOADERS_BY_SUFFIX: dict[str, type[machinery.ExtensionFileLoader | CachedBytecodeLoader]] = {
    machinery.EXTENSION_SUFFIXES[0]: machinery.ExtensionFileLoader,
    ".py": CachedBytecodeLoader,
    PACKAGE_SUFFIX: CachedBytecodeLoader,
}


class ProbelinkModuleFinder:
    """A meta path finder that tests the three possible paths of a probelink module directly.

    The default finder is slower because it first lists each directory and checks its modification time.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> machinery.ModuleSpec | None:
        if not path or not name.startswith("probelink."):
            return None
        stem = f"{path[0]}/{name.rpartition('.')[2]}"
        for suffix, loader_class in LOADERS_BY_SUFFIX.items():
            module_path = stem + suffix
            if os.access(module_path, os.F_OK):
                spec = machinery.ModuleSpec(name, loader_class(name, module_path), origin=module_path)
                spec.submodule_search_locations = [stem] if suffix == PACKAGE_SUFFIX else None
                spec.has_location = True
                return spec
        return None


def load_cython_runtime() -> None:
    """Import Cython's shared runtime while the import of `collections.abc` is blocked.

    The runtime imports that module only to register its memoryview type as a Sequence, and ignores an ImportError.
    """
    sys.modules["collections.abc"] = None  # type: ignore[assignment]
    try:
        __import__("probelink.columns._cython_runtime")
    except ModuleNotFoundError:  # the kernels are not compiled
        pass
    finally:
        del sys.modules["collections.abc"]


def configure_fast_imports() -> None:
    """Configure the interpreter for fast imports. The settings are global, so only the command line uses them."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    sys.setdlopenflags(os.RTLD_LAZY)  # a kernel calls only a few of the interpreter functions that it references
    sys.meta_path.insert(0, ProbelinkModuleFinder())


def configure_link_startup() -> None:
    """Apply the further settings that suit only a link."""
    gc.disable()  # a link creates little garbage
    if "collections" not in sys.modules:
        load_cython_runtime()
