"""Summarizes an image for the rules of a directory, so that its file need not stay open."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from probelink.check.exports import Exports
from probelink.check.fixups import MAX_NAME_LENGTH, Pointers
from probelink.check.lazy_dylibs import list_lazy_dylibs
from probelink.check.subject import Dependency, Subject
from probelink.formats.macho import constants as macho
from probelink.formats.macho.dylib import pack_names, read_command_strings, read_external_symbols
from probelink.formats.macho.image import decode_c_string
from probelink.formats.macho.versions import get_platform_name

CLASS_DATA_WORD = 4  # in a class: isa, superclass, cache, vtable, data
CLASS_NAME_OFFSETS = {4: 16, 8: 24}  # in a class_ro_t, by word size
# The other platforms whose libraries dyld loads into a process.
COMPATIBLE_PLATFORMS = {
    macho.PLATFORM_MACCATALYST: {macho.PLATFORM_MACOS},
    macho.PLATFORM_IOS: {macho.PLATFORM_XROS},
    macho.PLATFORM_IOSSIMULATOR: {macho.PLATFORM_XROS_SIMULATOR},
}


@dataclass(eq=False)
class Module:
    path: str
    architecture: str
    cputype: int
    filetype: int
    platform: int
    platforms: set[int]  # a zippered image has two
    minimum_version: int
    install_name: str
    dependencies: list[Dependency]  # the lazily loaded dylibs follow those that have library ordinals
    rpaths: list[str]
    export_names: bytes | None  # each is NUL-terminated; None if they are unknown
    required_imports: dict[int, list[bytes]]  # the names that are not weak imports, by library ordinal
    class_names: list[str]

    @cached_property
    def exports(self) -> frozenset[bytes]:
        return frozenset((self.export_names or b"").split(b"\0"))

    @cached_property
    def real_path(self) -> str:
        return os.path.realpath(self.path)

    def format_target(self) -> str:
        return f"{self.architecture} {get_platform_name(self.platform)}"

    def select_slice(self, slices: list[Module]) -> Module | None:
        """Return the one of a file's `slices` that a process with this image's architecture and platform loads."""
        platforms = {*self.platforms, *COMPATIBLE_PLATFORMS.get(self.platform, ())}
        loadable_slices = [
            module
            for module in slices
            if module.cputype == self.cputype
            and (self.architecture != "arm64e" or module.architecture == "arm64e")
            and module.platforms & platforms
        ]
        return min(loadable_slices, key=lambda module: module.architecture != self.architecture, default=None)


def create_module(path: str, subject: Subject, pointers: Pointers | None, exports: Exports | None) -> Module:
    image = subject.image
    export_names = exports.read_names() if exports else None
    imports = list_imports(subject, pointers) if pointers else iter(())
    if pointers and not pointers.lists_binds:
        export_names = pack_names(read_external_symbols(image, is_defined=True))
        imports = list_undefined_symbols(subject)
    required_imports: dict[int, list[bytes]] = {}
    for ordinal, name in dict.fromkeys(imports):
        required_imports.setdefault(ordinal, []).append(name)
    dependencies = subject.dependencies.copy()
    for dylib in list_lazy_dylibs(subject):
        dependencies.append(Dependency(dylib.install_name, dylib.is_weak, is_reexported=False))
        required_imports[len(dependencies)] = [] if dylib.is_weak else list(map(os.fsencode, dylib.symbol_names))
    return Module(
        path=path,
        architecture=image.architecture,
        cputype=image.cputype,
        filetype=image.filetype,
        platform=subject.platform,
        platforms={subject.platform, *(version.platform for version in subject.build_versions)},
        minimum_version=subject.minimum_version,
        install_name="".join(read_command_strings(image, macho.LC_ID_DYLIB)[:1]),
        dependencies=dependencies,
        rpaths=read_command_strings(image, macho.LC_RPATH),
        export_names=export_names,
        required_imports=required_imports,
        class_names=list(list_class_names(subject, pointers)) if pointers and not subject.is_encrypted else [],
    )


def list_imports(subject: Subject, pointers: Pointers) -> Iterator[tuple[int, bytes]]:
    """Yield the library ordinal and the name of each import that names one image and is not weak."""
    fixups = pointers.fixups
    start = min(fixups.import_name_offsets, default=len(subject.image.data))
    names = bytes(subject.image.data[start:]) + b"\0"
    for offset, ordinal, is_weak in zip(
        fixups.import_name_offsets, fixups.import_ordinals, fixups.is_weak_import, strict=True
    ):
        if not is_weak and ordinal >= macho.BIND_SPECIAL_DYLIB_MAIN_EXECUTABLE:
            yield ordinal, names[offset - start : names.index(0, offset - start)]


def list_undefined_symbols(subject: Subject) -> Iterator[tuple[int, bytes]]:
    """Like `list_imports`, for an image that predates LC_DYLD_INFO."""
    for symbol in read_external_symbols(subject.image, is_defined=False):
        if symbol.desc >> 8 and not symbol.desc & macho.N_WEAK_REF:
            yield symbol.desc >> 8, os.fsencode(symbol.name)


def list_class_names(subject: Subject, pointers: Pointers) -> Iterator[str]:
    """Yield the name of each Objective-C class that the image defines."""
    word_size = subject.image.word_size
    for section in subject.sections:
        if section.name != "__objc_classlist":
            continue
        start = section.address - subject.base_address
        for offset in range(start, start + len(subject.read_memory(section.address, section.size)), word_size):
            target = pointers.read_target(offset)
            if target is not None:
                target = pointers.read_target(target + CLASS_DATA_WORD * word_size)
            if target is not None:  # the low bits of the data pointer mark a Swift class
                target = pointers.read_target((target & -word_size) + CLASS_NAME_OFFSETS[word_size])
            if target is not None:
                yield decode_c_string(subject.read_memory(subject.base_address + target, MAX_NAME_LENGTH))
