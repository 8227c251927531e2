"""Implements dyld: loads the images of a program, and serves the program's requests at run time."""

import os
from collections import deque
from pathlib import Path

from testkit.loader import cxx
from testkit.loader.checks import validate_image
from testkit.loader.deferred import read_lazy_dylibs
from testkit.loader.image import Image, LoadError
from testkit.loader.mapping import Mapping
from testkit.loader.memory import IMAGE_GAP, align_up, read_string
from testkit.loader.symbols import SymbolResolver
from testkit.structure.signing import FUNCTION_POINTER_SCHEMA

# Rust's standard library links libiconv but imports no symbol from it.
_LIBSYSTEM_INSTALL_NAMES = ("/usr/lib/libSystem.B.dylib", "/usr/lib/libSystem.dylib", "/usr/lib/libiconv.2.dylib")
_RAISE_EXCEPTION_SYMBOL = "__Unwind_RaiseException"
_RTLD_DEFAULT = 2**64 - 2


class Dyld:
    """The dynamic loader of one process.

    `machine` provides the address space and libSystem. `libraries` maps install names to file paths, and relative
    paths are resolved against `working_directory`. `on_load` is called with each Mapping before it is mapped.
    """

    def __init__(self, machine, executable, working_directory, libraries, on_load):
        self.machine = machine
        self.mappings = []  # The mappings are in load order.
        self.resolver = SymbolResolver(machine, self.mappings)
        self.lazily_bound_symbols = []
        self._executable = executable
        self._working_directory = Path(working_directory)
        self._library_paths = libraries
        self._on_load = on_load
        self._next_free_address = machine.image_region_start
        self._initializer_queues = []  # There is one for the launch, and one for each `dlopen` in progress.
        self._initialized_mappings = set()  # These include the mappings whose initializers are queued.
        self._implicit_mappings = []  # No load command names these.
        self._terminators = []

    # The program calls the following services at run time. Their arguments and results are pointer-sized integers.

    def load_executable(self):
        """Load the executable and its dependencies, and return the address of its entry point."""
        if self._executable.file_type != "EXECUTE":
            raise self._executable.create_error(f"not an executable: filetype is {self._executable.file_type}")
        mapping = self._load_image(self._executable, None)
        self._begin_initialization(mapping)
        for command in mapping.image.get_commands("LC_MAIN"):
            entry_point = mapping.header_address + int(command["entryoff"])
            mapping.validate_code_address(entry_point, "the entry point")
            return entry_point
        raise mapping.image.create_error("the executable has no LC_MAIN load command")

    def pop_initializer(self):
        """Return the address of the next initializer of the innermost load, or 0 to end that load."""
        if self._initializer_queues[-1]:
            return self._initializer_queues[-1].popleft()
        self._initializer_queues.pop()
        return 0

    def pop_terminator(self):
        """Return the address of the next terminator to call, or 0 if none remains."""
        return self._terminators.pop() if self._terminators else 0

    def bind_lazy_symbol(self, image_cookie, opcode_offset):
        """Perform the lazy bind at `opcode_offset` in the image that contains the address `image_cookie`."""
        mapping = self.find_mapping(image_cookie)
        if not mapping:
            raise LoadError(f"a stub helper passed the address {image_cookie:#x}, which is outside every image")
        if not (bind := mapping.image.lazy_binds.get(opcode_offset)):
            raise mapping.image.create_error(
                f"a stub helper passed the offset {opcode_offset:#x}, which is not the start of a lazy bind entry"
            )
        target_address = self.resolver.resolve_bind(mapping, bind)
        self._write_pointers(bind.address + mapping.slide, target_address)
        self.lazily_bound_symbols.append(bind.symbol)
        return target_address

    def find_tlv_template(self, key, result_address):
        """Store the address and size of the thread-local template of image `key` at `result_address`."""
        self._write_pointers(result_address, *self.mappings[key - 1].get_tlv_template())
        return 1

    def find_unwind_sections(self, address, result_address):
        """Store the dyld_unwind_sections of the image that contains `address`, and return whether there is one."""
        if mapping := self.find_mapping(address):
            section_ranges = *mapping.get_section_range("__eh_frame"), *mapping.get_section_range("__unwind_info")
            self._write_pointers(result_address, mapping.header_address, *section_ranges)
        return bool(mapping)

    def dlopen(self, path_address, caller_address):
        """Load a library, and return its handle. The caller must then pop the initializers."""
        if not path_address:
            self._begin_initialization(None)
            return _RTLD_DEFAULT
        parent = self.find_mapping(caller_address) or self.mappings[0]
        mapping = self._open_library(read_string(self.machine, path_address), parent)
        return mapping.header_address if mapping else 0

    def open_lazy_dylib(self, flag_address, header_address):
        """Like `dlopen`, for the lazy dylib of the image at `header_address` whose flag is at `flag_address`."""
        parent, dylib = self._find_lazy_dylib(flag_address, header_address)
        if mapping := self._open_library(dylib.install_name, parent):
            return mapping.header_address
        if not dylib.may_be_missing:
            raise parent.image.create_error(f"lazy load of {dylib.install_name} failed: library not found")
        return 0

    def bind_lazy_dylib(self, flag_address, header_address, handle):
        """Bind the slots of a lazy dylib to the exports of the library `handle`, and set its flag."""
        parent, dylib = self._find_lazy_dylib(flag_address, header_address)
        for slot in dylib.slots:
            definition = self.resolver.find_export(self.find_mapping(handle), slot.symbol)
            if not definition and not dylib.may_be_missing:
                raise parent.image.create_error(f"lazy load of {dylib.install_name} failed: {slot.symbol} not found")
            pointer, slot_address = definition.address if definition else 0, header_address + slot.offset
            if slot.schema:
                pointer = self.machine.sign_pointer(pointer, slot.schema, slot_address)
            self._write_pointers(slot_address, pointer)
        self.machine.write(flag_address, (1).to_bytes(4, "little"))
        return 0

    def dlsym(self, handle, name_address):
        symbol = "_" + read_string(self.machine, name_address)
        if handle == _RTLD_DEFAULT:
            definition = self.resolver.find_in_flat_namespace(symbol)
        else:
            definition = self.resolver.find_export(self.find_mapping(handle), symbol)
        if not definition:
            return 0
        mapping = self.find_mapping(definition.address)
        if self._executable.arch == "arm64e" and (not mapping or mapping.is_code_address(definition.address)):
            return self.machine.sign_pointer(definition.address, FUNCTION_POINTER_SCHEMA)
        return definition.address

    def _write_pointers(self, address, *values):
        pointer_size = self._executable.pointer_size
        self.machine.write(address, b"".join(value.to_bytes(pointer_size, "little") for value in values))

    # Address lookup.

    def find_mapping(self, address):
        return next((mapping for mapping in self.mappings if mapping.contains_address(address)), None)

    def symbolize_address(self, address):
        if symbol := self.resolver.libsystem.unimplemented_symbols.get(address):
            return f"{symbol}, which the loader's libSystem does not implement"
        mapping = self.find_mapping(address)
        return mapping.symbolize_address(address) if mapping else f"{address:#x}"

    # Image loading. In these methods, `parent` is the mapping that requests the image, or None for the executable.

    def _find_lazy_dylib(self, flag_address, header_address):
        parent = next(mapping for mapping in self.mappings if mapping.header_address == header_address)
        dylibs = {header_address + dylib.flag_offset: dylib for dylib in read_lazy_dylibs(parent.image)}
        return parent, dylibs[flag_address]

    def _open_library(self, install_name, parent):
        """Load a library unless it is loaded, and begin its initialization. Return its mapping, or None."""
        mapping = None
        if path := self._find_library_path(install_name, parent):
            mapping = self._find_mapping_by_path(path) or self._load_image(Image(path, self._executable.arch), parent)
        self._begin_initialization(mapping)
        return mapping

    def _load_image(self, image, parent):
        """Load `image` and its transitive dependencies, and return the image's mapping."""
        first_index = len(self.mappings)
        root_mapping = self._add_mapping(image, parent)
        self._load_dependencies(root_mapping)
        self._load_unwinder(root_mapping)
        new_mappings = self.mappings[first_index:]
        for tlv_key, mapping in enumerate(new_mappings, first_index + 1):
            self._finalize_mapping(mapping, tlv_key)
        return root_mapping

    def _add_mapping(self, image, parent):
        """Validate `image`, choose its slide, and append its mapping to the load order."""
        validate_image(image)
        if image.arch != self._executable.arch:
            raise image.create_error(
                f"architecture {image.arch} is incompatible with the executable's architecture {self._executable.arch}"
            )
        if parent and image.file_type not in ("DYLIB", "BUNDLE"):
            raise image.create_error(f"not a dylib or a bundle: filetype is {image.file_type}")
        has_fixed_address = image.file_type == "EXECUTE" and "PIE" not in image.flags
        slide = 0 if has_fixed_address else self._next_free_address + IMAGE_GAP - image.base_address
        mapping = Mapping(image, slide, parent)
        self._next_free_address = max(self._next_free_address, align_up(mapping.end_address, IMAGE_GAP))
        self.mappings.append(mapping)
        return mapping

    def _load_dependencies(self, mapping):
        """Add the dependencies of `mapping` recursively. Direct dependencies precede indirect ones in load order."""
        first_index = len(self.mappings)
        mapping.libraries = [self._load_library(dependency, mapping) for dependency in mapping.image.dependencies]
        for library in self.mappings[first_index:]:
            self._load_dependencies(library)

    def _load_unwinder(self, parent):
        """Add the C++ runtime, which contains the unwinder, if an image imports the unwinder and none exports it.

        Rust programs need this: they expect the unwinder in libSystem, and do not link libc++.
        """
        images = [mapping.image for mapping in self.mappings]
        imports = {bind.symbol for image in images for bind in [*image.binds, *image.lazy_binds.values()]}
        if _RAISE_EXCEPTION_SYMBOL in imports and not any(_RAISE_EXCEPTION_SYMBOL in image.exports for image in images):
            runtime_image = Image(self._find_library_path(cxx.INSTALL_NAME, parent))
            self._implicit_mappings.append(self._add_mapping(runtime_image, parent))
            self._load_dependencies(self._implicit_mappings[-1])

    def _load_library(self, dependency, parent):
        """Return the Mapping or LibSystem that satisfies `dependency`, or None for a missing weak dylib."""
        install_name = dependency.install_name
        if install_name in _LIBSYSTEM_INSTALL_NAMES:
            return self.resolver.libsystem
        for mapping in self.mappings:
            if any(command["name"] == install_name for command in mapping.image.get_commands("LC_ID_DYLIB")):
                return mapping
        if path := self._find_library_path(install_name, parent):
            return self._find_mapping_by_path(path) or self._add_mapping(Image(path, self._executable.arch), parent)
        if dependency.command == "LC_LOAD_WEAK_DYLIB":
            return None
        raise parent.image.create_error(f"library not loaded: {install_name}")

    def _find_mapping_by_path(self, path):
        return next((mapping for mapping in self.mappings if mapping.image.path.samefile(path)), None)

    def _find_library_path(self, install_name, parent):
        if install_name in self._library_paths:
            candidates = [self._library_paths[install_name]]
        elif install_name == cxx.INSTALL_NAME:
            candidates = [cxx.build_cxx_runtime(self._executable.arch) / "libc++.dylib"]
        else:
            candidates = self._expand_install_name(install_name, parent)
        paths = (self._working_directory / candidate for candidate in candidates)
        return next((path for path in paths if path.is_file()), None)

    def _expand_install_name(self, install_name, parent):
        """Yield the candidate paths for `install_name`, expanding @rpath, @loader_path and @executable_path."""
        prefix, _, suffix = install_name.partition("/")
        if prefix == "@rpath":
            while parent:
                for command in parent.image.get_commands("LC_RPATH"):
                    if not command["path"].startswith("@rpath"):
                        yield from self._expand_install_name(os.path.join(command["path"], suffix), parent)
                parent = parent.loaded_by
        elif image := {"@loader_path": parent.image, "@executable_path": self._executable}.get(prefix):
            yield image.path.resolve().parent / suffix
        else:
            yield install_name

    def _finalize_mapping(self, mapping: Mapping, tlv_key):
        self._apply_fixups(mapping)
        if mapping.image.arch == "arm64e":
            mapping.sign_pointers(self.machine)
        mapping.initialize_tlv_descriptors(tlv_key)
        self._on_load(mapping)
        mapping.map_segments(self.machine)

    def _apply_fixups(self, mapping: Mapping):
        mapping.apply_rebases()
        for bind in mapping.image.binds:
            mapping.write_fixup(bind.address, self.resolver.resolve_bind(mapping, bind))
        for bind in mapping.image.lazy_binds.values():
            # Report an unresolvable lazy bind at load time, even if this run never calls the function.
            if bind.library != "flat-namespace":
                self.resolver.resolve_bind(mapping, bind)
        for bind in mapping.image.weak_binds:
            if definition := self.resolver.find_coalesced_definition(bind.symbol):
                mapping.write_fixup(bind.address, definition.address + bind.addend)

    def _begin_initialization(self, root_mapping):
        """Add a queue with the initializers of `root_mapping`, which may be None, and of its dependencies."""
        self._initializer_queues.append(deque())
        roots = [root_mapping, *self._implicit_mappings]
        for mapping in roots:
            self._queue_initializers(mapping, roots)

    def _queue_initializers(self, mapping, upward_libraries):
        """Queue the initializers and terminators of `mapping` once, after those of its regular dependencies.

        Its upward dependencies are appended to `upward_libraries`, and its delayed ones are omitted.
        """
        if not isinstance(mapping, Mapping) or mapping in self._initialized_mappings:
            return
        self._initialized_mappings.add(mapping)
        for dependency, library in zip(mapping.image.dependencies, mapping.libraries, strict=True):
            if dependency.is_delayed:
                continue
            if dependency.command == "LC_LOAD_UPWARD_DYLIB":
                upward_libraries.append(library)
            else:
                self._queue_initializers(library, upward_libraries)
        self._initializer_queues[-1] += mapping.list_initializers()
        self._terminators += mapping.list_terminators()
