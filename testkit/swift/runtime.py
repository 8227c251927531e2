"""python -m testkit.swift.runtime PROGRAM

Maps an x86_64 Mach-O executable and its dylibs into this process, and runs it with the Linux build of the Swift
runtime. Without Objective-C interoperability, that runtime reads the same metadata as Apple's does. The interpreter
must be started through `toolchain.get_dynamic_loader_command`.
"""

import ctypes
import sys
from pathlib import Path

from testkit.loader.dyld import Dyld
from testkit.loader.image import Image
from testkit.loader.in_process import InProcessMemory
from testkit.loader.symbols import Definition
from testkit.swift.toolchain import LIBRARY_BY_MODULE, RUNTIME_INSTALL_DIRECTORY, get_runtime_library

HOST_PROCESS = ctypes.CDLL(None)
ADDRESS_SPACE_SIZE = 1 << 30
STACK_GUARD = ctypes.c_uint64(0x5AFE_57AC_0000_0A00)
# Nothing calls the binder, because the lazy pointers are bound at load time.
HOST_SYMBOL_NAMES = {"dyld_stub_binder": "abort", "___bzero": "bzero", "_malloc_size": "malloc_usable_size"}

# The runtime's `MetadataSections` has a version, a base address, two unused words, and a range for each of these.
METADATA_SECTIONS_VERSION = 4
METADATA_SECTION_NAMES = (
    *("__swift5_protos", "__swift5_proto", "__swift5_types", "__swift5_typeref", "__swift5_reflstr"),
    *("__swift5_fieldmd", "__swift5_assocty", "__swift5_replace", "__swift5_replac2", "__swift5_builtin"),
    *("__swift5_capture", "__swift5_mpenum", "__swift5_acfuncs", "__swift5_rattrs", "__swift5_tests"),
)


class HostLibraries:
    """The exports of glibc and of the Swift runtime, which stand in for libSystem and the runtime's dylibs."""

    def __init__(self):
        for library_name in LIBRARY_BY_MODULE.values():
            ctypes.CDLL(get_runtime_library(library_name), ctypes.RTLD_GLOBAL)

    def find_symbol(self, symbol):
        if symbol == "___stack_chk_guard":
            return Definition(ctypes.addressof(STACK_GUARD))
        host_name = HOST_SYMBOL_NAMES.get(symbol, symbol[1:])
        try:
            return Definition(ctypes.cast(HOST_PROCESS[host_name], ctypes.c_void_p).value)
        except AttributeError:
            return None


class SwiftDyld(Dyld):
    def __init__(self, executable):
        memory = InProcessMemory(ADDRESS_SPACE_SIZE)
        super().__init__(memory, executable, executable.path.parent, {}, self._bind_lazy_pointers)
        self.resolver.libsystem = HostLibraries()

    def _bind_lazy_pointers(self, mapping):
        for bind in mapping.image.lazy_binds.values():
            mapping.write_fixup(bind.address, self.resolver.resolve_bind(mapping, bind))

    def _load_library(self, dependency, parent):
        if dependency.install_name.startswith(RUNTIME_INSTALL_DIRECTORY):
            return self.resolver.libsystem
        return super()._load_library(dependency, parent)


def register_metadata(mapping):
    """Pass the metadata sections of `mapping` to the runtime. Return the record, which must outlive the program."""
    words = [METADATA_SECTIONS_VERSION, mapping.header_address, 0, 0]
    words += [word for name in METADATA_SECTION_NAMES for word in mapping.get_section_range(name)]
    record = (ctypes.c_uint64 * len(words))(*words)
    HOST_PROCESS.swift_addNewDSOImage(record)
    return record


def run_program(path):
    dyld = SwiftDyld(Image(path))
    entry_point = dyld.load_executable()
    # A dylib's metadata is registered before that of its clients, which may replace its dynamic functions.
    dyld.metadata_records = [register_metadata(mapping) for mapping in reversed(dyld.mappings)]
    while initializer := dyld.pop_initializer():
        ctypes.CFUNCTYPE(None)(initializer)()
    argv = (ctypes.c_char_p * 2)(bytes(path), None)
    HOST_PROCESS.exit(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(entry_point)(1, argv))


if __name__ == "__main__":
    run_program(Path(sys.argv[1]).absolute())
