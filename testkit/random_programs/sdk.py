"""Generates an SDK of text stubs: libSystem, and libraries and frameworks with re-exports and `$ld$` directives."""

import json
from dataclasses import dataclass, field

from testkit.random_programs.choices import Kind, Symbol

CLIENT_NAME = "Client"  # Generated links pass this name with -client_name.
PERSONALITY_NAMES = ["___gxx_personality_v0", "___objc_personality_v0"]
RUNTIME_NAMES = ["dyld_stub_binder", "__tlv_bootstrap", *PERSONALITY_NAMES]


@dataclass(eq=False)
class Library:
    name: str
    install_name: str
    symbols: list[Symbol]
    current_version: str = "1"
    compatibility_version: str = "1"
    directives: list[str] = field(default_factory=list)
    reexports: list[Library] = field(default_factory=list)
    parent_umbrella: str | None = None
    allowable_clients: list[str] = field(default_factory=list)
    is_inlined: bool = False  # whether the stub of the re-exporting library also describes this library

    @property
    def is_framework(self):
        return ".framework/" in self.install_name

    @property
    def is_renamed(self):
        return any("$install_name$" in directive or directive.endswith("$$") for directive in self.directives)

    def list_documents(self):
        return [self, *(library for child in self.reexports if child.is_inlined for library in child.list_documents())]

    def group_exports(self):
        """Return the names of the regular, the weak and the thread-local exports."""
        groups = list(self.directives), [], []
        for symbol in self.symbols:
            groups[2 if symbol.kind == Kind.THREAD_LOCAL else symbol.is_weak].append(symbol.name)
        return groups


class Sdk:
    """`linked_libraries` are for the command line, and `importable_symbols` are those that they make available."""

    def __init__(self, choices, target):
        self.choices, self.target = choices, target
        self.stub_version = choices.choice([4, 4, 5])
        self.libraries, self.importable_symbols, self._hidden_names = [], [], set()
        self._shareable_symbols = []  # the symbols that another library may also export
        self._create_libsystem()
        self.linked_libraries = [self._create_public_library(depth=0) for _ in range(choices.randint(0, 3))]
        if choices.use_feature("$ld$ directives"):
            for library in self.libraries[2:]:
                for _ in range(choices.randint(0, 2)):
                    self._add_directive(library)
        public_children = [
            child for library in self.linked_libraries for child in library.reexports if _is_public(child)
        ]
        for child in public_children:
            if not child.allowable_clients and choices.use_feature("re-exported library on the command line", 0.5):
                child.is_inlined = False
                self.linked_libraries.insert(choices.randint(0, len(self.linked_libraries)), child)
        self.importable_symbols = [
            symbol for symbol in self.importable_symbols if symbol.name not in self._hidden_names
        ]

    def _create_symbols(self, is_reexported):
        choices, symbols = self.choices, []
        for _ in range(choices.randint(1, 3)):
            kind = choices.choice([Kind.FUNCTION, Kind.FUNCTION, Kind.DATA])
            if self.target.supports_thread_locals and choices.use_feature("imported thread-locals", 0.2):
                kind = Kind.THREAD_LOCAL
            is_weak = kind != Kind.THREAD_LOCAL and choices.use_feature("weak exports", 0.3)
            symbols.append(Symbol(choices.create_name(f"_imported_{kind}"), kind, is_import=True, is_weak=is_weak))
        duplicates = []
        if self._shareable_symbols and choices.use_feature("symbol in several libraries", 0.5):
            duplicate = choices.choice(self._shareable_symbols)
            if duplicate.is_weak:  # With three exporters, the linkers can disagree on which one a weak lookup names.
                self._shareable_symbols.remove(duplicate)
            duplicates.append(
                duplicate._replace(is_weak=duplicate.is_weak and choices.flip_coin() and not is_reexported)
            )
        # ld64 does not search past a weak export that it finds through a library without weak exports of its own.
        self._shareable_symbols += [symbol for symbol in symbols if not (symbol.is_weak and is_reexported)]
        self.importable_symbols += symbols
        return symbols + duplicates

    def _create_library(self, name, path, is_reexported=True):
        versions = f"{self.choices.randint(3, 900)}.{self.choices.randint(0, 9)}", str(self.choices.randint(1, 3))
        symbols = self._create_symbols(is_reexported)
        self.libraries.append(Library(name, self.target.system_root + path, symbols, *versions))
        return self.libraries[-1]

    def _create_libsystem(self):
        filename = "libSystem.dylib" if self.target.system_root else "libSystem.B.dylib"
        libsystem = self._create_library("System", f"/usr/lib/{filename}", is_reexported=False)
        libdyld = self._create_library("dyld", "/usr/lib/system/libdyld.dylib")
        libdyld.symbols += [Symbol(name, Kind.FUNCTION) for name in RUNTIME_NAMES]
        libdyld.parent_umbrella, libdyld.is_inlined = "System", True
        libsystem.reexports.append(libdyld)

    def _create_public_library(self, depth):
        name = self.choices.create_name("Kit")
        paths = [f"/usr/lib/lib{name}.dylib", f"/System/Library/Frameworks/{name}.framework/{name}"]
        library = self._create_library(name, self.choices.choice(paths), is_reexported=depth > 0)
        while depth < 2 and self.choices.use_feature("re-exports", 0.5, enabled_fraction=0.6):
            library.reexports.append(self._create_child(library, depth + 1))
        return library

    def _create_child(self, parent, depth):
        """Return a library for `parent` to re-export: a public one, a sub-framework or a private framework."""
        choices = self.choices
        if choices.flip_coin():
            child = self._create_public_library(depth)
        else:
            name = choices.create_name("Part")
            is_nested = parent.is_framework and choices.flip_coin()
            directory = f"Frameworks/{parent.name}.framework/Frameworks" if is_nested else "PrivateFrameworks"
            child = self._create_library(name, f"/System/Library/{directory}/{name}.framework/{name}")
            child.parent_umbrella = parent.name if is_nested else None
            if choices.flip_coin(0.3):
                child.reexports.append(self._create_public_library(depth + 1))
        if choices.use_feature("allowable clients", 0.5):
            child.allowable_clients = [parent.name, *choices.choose_subset([CLIENT_NAME])]
        child.is_inlined = choices.flip_coin()
        return child

    def _add_directive(self, library):
        """Add a `$ld$` symbol to `library`. One in four applies to another version or platform than the target's."""
        choices, target = self.choices, self.target
        applies = choices.flip_coin(0.75)
        condition = f"os{target.version if applies else '1.2'}"
        if (symbol := choices.choice(library.symbols)).kind == Kind.THREAD_LOCAL:
            return  # ld64 forgets that a symbol is thread-local if a directive names it.
        match choices.choice(["hide", "add", "weak", "install_name", "previous", "previous"]):
            case "hide":
                library.directives.append(f"$ld$hide${condition}${symbol.name}")
                self._hidden_names.update([symbol.name] if applies and choices.flip_coin(0.9) else [])
            case "add":
                added_name = choices.create_name("_added_function")
                library.directives.append(f"$ld$add${condition}${added_name}")
                self.importable_symbols += [Symbol(added_name, Kind.FUNCTION, is_import=True)] * applies
            case "weak":
                library.directives.append(f"$ld$weak${condition}${symbol.name}")
            case "install_name" if not any("$install_name$" in directive for directive in library.directives):
                library.directives.append(f"$ld$install_name${condition}$/usr/lib/libOld{library.name}.dylib")
                if choices.flip_coin():
                    library.directives.append(f"$ld$compatibility_version${condition}$7.1")
            case "previous" if not any("$previous$" in directive for directive in library.directives):
                library.directives.append(self._create_previous_directive(library, symbol, applies))

    def _create_previous_directive(self, library, symbol, applies):
        """Return a directive that moves `symbol`, or all of `library`, to a library that may also be linked."""
        choices, target = self.choices, self.target
        symbol_name = choices.choice([symbol.name, symbol.name, ""])
        install_name = f"/usr/lib/libPrevious{library.name}.dylib"
        if symbol_name and choices.flip_coin():
            install_name = choices.choice(self.linked_libraries).install_name
            if install_name == library.install_name:
                install_name = self.libraries[0].install_name
        platform_number, end_version = target.platform.number, "99.0"
        if not applies:
            other_platform_number = platform_number % 4 + 1
            platform_number, end_version = choices.choice(
                [(other_platform_number, "99.0"), (platform_number, target.version)]
            )
        version = choices.choice(["", "2.5"])
        return f"$ld$previous${install_name}${version}${platform_number}$1.0${end_version}${symbol_name}$"

    def write_stubs(self, sdk_directory, stub_targets):
        """Write the .tbd files, which declare the targets `stub_targets`, under `sdk_directory`."""
        format_stub = _format_yaml_stub if self.stub_version == 4 else _format_json_stub
        for library in self.libraries:
            if not library.is_inlined:
                stem = library.install_name.removesuffix(".dylib").removesuffix(".B")
                path = sdk_directory / f"{stem.lstrip('/')}.tbd"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(format_stub(library.list_documents(), stub_targets))


def _is_public(library):
    return library.name.startswith("Kit")


def _format_list(names):
    return f"[ {', '.join(map(repr, names))} ]"


def _format_yaml_stub(libraries, stub_targets):
    targets, lines = f"targets: [ {', '.join(stub_targets)} ]", []
    for library in libraries:
        lines += ["--- !tapi-tbd", "tbd-version: 4", targets, f"install-name: '{library.install_name}'"]
        lines += [f"current-version: {library.current_version}"]
        lines += [f"compatibility-version: {library.compatibility_version}"]
        if library.parent_umbrella:
            lines += ["parent-umbrella:", f"  - {targets}", f"    umbrella: {library.parent_umbrella}"]
        if library.allowable_clients:
            lines += ["allowable-clients:", f"  - {targets}", f"    clients: {_format_list(library.allowable_clients)}"]
        if install_names := [child.install_name for child in library.reexports]:
            lines += ["reexported-libraries:", f"  - {targets}", f"    libraries: {_format_list(install_names)}"]
        lines += ["exports:", f"  - {targets}"]
        groups = zip(("symbols", "weak-symbols", "thread-local-symbols"), library.group_exports(), strict=True)
        lines += [f"    {key}: {_format_list(names)}" for key, names in groups if names]
    return "\n".join([*lines, "...\n"])


def _describe_json_library(library, stub_targets):
    groups = zip(("global", "weak", "thread_local"), library.group_exports(), strict=True)
    description = {
        "target_info": [{"target": target, "min_deployment": "1.0"} for target in stub_targets],
        "install_names": [{"name": library.install_name}],
        "current_versions": [{"version": library.current_version}],
        "compatibility_versions": [{"version": library.compatibility_version}],
        "exported_symbols": [{"data": {key: names for key, names in groups if names}}],
    }
    if library.parent_umbrella:
        description["parent_umbrellas"] = [{"umbrella": library.parent_umbrella}]
    if library.allowable_clients:
        description["allowable_clients"] = [{"clients": library.allowable_clients}]
    if library.reexports:
        description["reexported_libraries"] = [{"names": [child.install_name for child in library.reexports]}]
    return description


def _format_json_stub(libraries, stub_targets):
    main_library, *inlined_libraries = (_describe_json_library(library, stub_targets) for library in libraries)
    return json.dumps({"tapi_tbd_version": 5, "main_library": main_library, "libraries": inlined_libraries}, indent=1)
