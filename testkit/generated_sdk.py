"""Generates .tbd stubs with the sizes and the layout of those in an iOS SDK, which cannot be redistributed."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

TARGETS = "[ arm64-ios, arm64e-ios ]"
LIST_INDENT, LINE_WIDTH = 23, 80  # TAPI breaks a list after the first item that passes this column
CLASS_PREFIX, METACLASS_PREFIX = "_OBJC_CLASS_$_", "_OBJC_METACLASS_$_"
CLASS_FRACTION, IVAR_FRACTION = 0.25, 0.05  # of the exports that are not Swift's
ITEM_OVERHEAD = 21  # the average bytes of indentation and punctuation for each name
SWIFT_SUFFIXES = ["SSvg", "Sbvs", "SivpMV", "yyF", "SayxGSgtKF", "ACx_tcfC", "qd__Sgqd__m_tKSeRd__lFTq", "xyYaKFTu"]
WORDS = """Accessibility Action Animation Attribute Buffer Collection Color Configuration Content Context Controller
    Descriptor Element Event Format Gesture Identifier Image Index Item Key Layout Manager Notification Options Property
    Provider Range Request Resource Scene Session State Storage Style Text Transaction Value View Window"""


@dataclass(frozen=True)
class Library:
    """A framework, or a library in /usr/lib if `name` starts with "lib"."""

    name: str
    size_kb: int
    swift_fraction: float = 0  # of the exported names
    inlined_names: Sequence[str] = ()  # private frameworks that it re-exports, and that share its file and its size
    reexported_names: Sequence[str] = ()  # public libraries that it re-exports, which have their own files

    @property
    def linker_option(self) -> list[str]:
        return [f"-l{self.name[3:]}"] if self.name.startswith("lib") else ["-framework", self.name]


MEDIUM_LIBRARIES = """libc++ libxml2 AudioToolbox CFNetwork CloudKit Contacts CoreData CoreImage CoreLocation
    CoreServices CoreText ImageIO Intents MapKit MediaPlayer Photos QuartzCore WebKit"""
SMALL_LIBRARIES = """libobjc libsqlite3 AVFAudio AVKit AuthenticationServices CoreAudio CoreBluetooth CoreMIDI
    CoreMotion CoreVideo ExternalAccessory FileProvider IOSurface LocalAuthentication MessageUI Metal OpenGLES
    SafariServices SystemConfiguration UniformTypeIdentifiers UserNotifications"""
SWIFT_OVERLAYS = """_Concurrency _StringProcessing AVFoundation Accelerate CoreAudio CoreFoundation CoreImage
    CoreMedia Darwin Dispatch Metal OSLog ObjectiveC Observation QuartzCore Spatial XPC os simd"""
# The sizes above 100 kB are those of real stubs, and the others are estimates.
LIBRARIES = [
    Library("Foundation", 5600, 0.85, reexported_names=["CoreFoundation", "libobjc"]),
    Library("UIKit", 2636, 0.3, ["UIKitCore", "UIFoundation", "DocumentManager", "PrintKitUI", "ShareSheet"]),
    Library("Network", 1999, 0.7),
    Library("SwiftUI", 1591, 1),
    Library("libswiftCore", 839, 1),
    Library("CoreMedia", 387, 0.3),
    Library("AVFoundation", 304, 0.1, ["AVFCore", "AVFCapture"], ["AVFAudio"]),
    Library("Accelerate", 278, 0, ["vImage", "vecLib", "BLAS", "LAPACK", "vDSP", "BNNS"]),
    Library("CoreGraphics", 236),
    Library("Combine", 182, 1),
    Library("Security", 135),
    Library("CoreFoundation", 124, reexported_names=["libobjc"]),
    Library("StoreKit", 123, 0.7),
    *(Library(name, 90, 0.2) for name in MEDIUM_LIBRARIES.split()),
    *(Library(name, 40) for name in SMALL_LIBRARIES.split()),
    *(Library(f"libswift{name}", 40, 1) for name in SWIFT_OVERLAYS.split()),
]


def get_install_name(name: str, framework_directory: str = "Frameworks") -> str:
    if name.startswith("lib"):
        return f"/usr/lib/{'swift/' if name.startswith('libswift') else ''}{name}.dylib"
    return f"/System/Library/{framework_directory}/{name}.framework/{name}"


def generate_names(module: str, swift_fraction: float, rng: random.Random) -> Iterator[str]:
    """Yield symbol names of `module` endlessly. The members of a Swift type share its long prefix."""
    words = WORDS.split()

    def generate_identifier(min_word_count: int, max_word_count: int) -> str:
        return "".join(rng.choices(words, k=rng.randint(min_word_count, max_word_count)))

    def mangle_identifier(identifier: str) -> str:
        return f"{len(identifier)}{identifier}"

    while True:
        is_swift, type_name = rng.random() < swift_fraction, generate_identifier(1, 3)
        for _ in range(rng.randint(1, 30)):
            if is_swift:
                labels = [generate_identifier(1, 2) for _ in range(rng.randint(1, 3))]
                type_prefix = f"_$s{mangle_identifier(module)}{mangle_identifier(type_name)}V"
                yield type_prefix + "".join(map(mangle_identifier, labels)) + rng.choice(SWIFT_SUFFIXES)
            elif rng.random() < CLASS_FRACTION:
                yield f"{CLASS_PREFIX}{module}{type_name}{generate_identifier(0, 1)}"
            elif rng.random() < IVAR_FRACTION:
                yield f"_OBJC_IVAR_$_{module}{type_name}._{generate_identifier(1, 2)}"
            else:
                yield f"_{module}{type_name}{generate_identifier(1, 2)}"


def generate_exports(module: str, size: int, swift_fraction: float) -> set[str]:
    """Return distinct names that take about `size` bytes in a stub."""
    exports, names = set(), generate_names(module, swift_fraction, random.Random(module))
    while size > 0:
        if (name := next(names)) not in exports:
            exports.add(name)
            size -= len(name.removeprefix(CLASS_PREFIX)) + ITEM_OVERHEAD
    return exports


def format_list(key: str, items: Sequence[str]) -> str:
    lines = [f"    {key}:".ljust(LIST_INDENT - 2) + "[ "]
    for item in items:
        if len(lines[-1]) > LINE_WIDTH:
            lines.append(" " * LIST_INDENT)
        lines[-1] += f"'{item}', " if "$" in item or "/" in item else f"{item}, "
    return "\n".join(lines).removesuffix(", ") + " ]\n" if items else ""


def format_document(install_name: str, exports: set[str], reexports: Sequence[str] = (), umbrella: str = "") -> str:
    """Return one YAML document of a version 4 stub."""
    entry_start = f"  - targets:         {TARGETS}\n"
    text = f"--- !tapi-tbd\ntbd-version:     4\ntargets:         {TARGETS}\ninstall-name:    '{install_name}'\n"
    if umbrella:
        text += f"parent-umbrella:\n{entry_start}    umbrella:        {umbrella}\n"
    if reexports:
        text += f"reexported-libraries:\n{entry_start}{format_list('libraries', reexports)}"
    keys = {CLASS_PREFIX: "objc-classes", METACLASS_PREFIX: "objc-classes", "_OBJC_IVAR_$_": "objc-ivars"}
    lists = {"symbols": set(), "objc-classes": set(), "objc-ivars": set()}
    for name in exports:
        prefix = next((prefix for prefix in keys if name.startswith(prefix)), "")
        lists[keys.get(prefix, "symbols")].add(name.removeprefix(prefix))
    return f"{text}exports:\n{entry_start}" + "".join(format_list(key, sorted(names)) for key, names in lists.items())


def write_stub(sdk_directory: Path, library: Library, required_exports: set[str]) -> list[str]:
    """Write the stub of `library`, which also exports `required_exports`, and return its generated names, sorted."""
    modules = [library.name.removeprefix("lib").replace("+", "x"), *library.inlined_names]
    if library.name.startswith("libswift"):
        modules[0] = modules[0].removeprefix("swift") + "Overlay"
    document_size = library.size_kb * 1000 // len(modules)
    own_exports, *inlined_exports = [generate_exports(name, document_size, library.swift_fraction) for name in modules]
    inlined_paths = [get_install_name(name, "PrivateFrameworks") for name in library.inlined_names]
    install_name, reexports = get_install_name(library.name), list(map(get_install_name, library.reexported_names))
    text = format_document(install_name, own_exports | required_exports, reexports + inlined_paths)
    for inlined_path, exports in zip(inlined_paths, inlined_exports, strict=True):
        text += format_document(inlined_path, exports, umbrella=library.name)
    stub_path = sdk_directory / f"{install_name[1:].removesuffix('.dylib')}.tbd"
    stub_path.parent.mkdir(parents=True, exist_ok=True)
    stub_path.write_text(text + "...\n")
    return sorted(own_exports.union(*inlined_exports))
