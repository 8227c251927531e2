"""python -m tests.build_systems.import_bundle MODULE BUNDLE PYTEST_ARGUMENTS...

Runs pytest with the x86_64 Mach-O extension module BUNDLE mapped into this interpreter as MODULE. macOS and Linux use
the same calling convention on x86_64, so the bundle's imports can bind to the Python and C libraries of this process.
"""

import ctypes
import importlib.machinery
import sys

import pytest

from testkit.loader.checks import validate_image
from testkit.loader.image import Image
from testkit.loader.in_process import InProcessMemory
from testkit.loader.mapping import Mapping

HOST_PROCESS = ctypes.PyDLL(None)


def load_bundle(path):
    """Map the bundle at `path` into this process, apply its fixups, and return its memory and its image."""
    image = Image(path)
    validate_image(image)
    memory = InProcessMemory(max(segment.address + segment.size for segment in image.segments))
    mapping = Mapping(image, memory.image_region_start, None)
    mapping.apply_rebases()
    for bind in [*image.binds, *image.lazy_binds.values()]:
        if bind.symbol != "dyld_stub_binder":  # nothing calls it, because the lazy pointers are bound here
            address = ctypes.cast(HOST_PROCESS[bind.symbol[1:]], ctypes.c_void_p).value
            mapping.write_fixup(bind.address, address + bind.addend)
    mapping.map_segments(memory)
    return memory, image


class BundleImporter:
    """Imports `module_name` from a bundle with multi-phase initialization, as importlib does after dlopen."""

    def __init__(self, module_name, bundle_path):
        self.module_name = module_name
        self.memory, image = load_bundle(bundle_path)
        init_address = (
            self.memory.image_region_start + image.exports[f"_PyInit_{module_name.rpartition('.')[2]}"].address
        )
        self.module_definition = ctypes.c_void_p(ctypes.PYFUNCTYPE(ctypes.c_void_p)(init_address)())
        HOST_PROCESS.Py_IncRef(ctypes.py_object(self))  # the code must stay mapped until the interpreter exits
        HOST_PROCESS.PyModule_FromDefAndSpec2.restype = ctypes.py_object

    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name == self.module_name else None

    def create_module(self, spec):
        return HOST_PROCESS.PyModule_FromDefAndSpec2(self.module_definition, ctypes.py_object(spec), sys.api_version)

    def exec_module(self, module):
        HOST_PROCESS.PyModule_ExecDef(ctypes.py_object(module), self.module_definition)


if __name__ == "__main__":
    sys.meta_path.insert(0, BundleImporter(*sys.argv[1:3]))
    sys.exit(pytest.main(sys.argv[3:]))
