"""Writes the JSON list of imports that Xcode requests with -sdk_imports."""

import json
import os
lazy from collections.abc import Iterable

from probelink import __version__
from probelink.files import AtomicFile
from probelink.formats.macho.versions import format_version, get_platform_name
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import find_references, select_symbols
from probelink.linker.model.tables import IMPORTED
lazy from probelink.linker.layout.image_layout import ImageProperties
lazy from probelink.linker.model.files import Dylib
lazy from probelink.linker.model.ids import ObjectId, SymbolId

FORMAT_VERSION = 1


@timed_pass
def write_sdk_imports(ctx: LinkContext, image: ImageProperties) -> None:
    """Write the imports of the output, or of each object."""
    options, tables = ctx.options, ctx.tables
    imports = [symbol for symbol in select_symbols(tables, IMPORTED) if tables.symbols.is_used[symbol]]
    imports += {symbol for dylib in image.lazy_dylibs for symbol, _ in dylib.slot_offsets}
    imports_by_path = group_by_object(ctx, imports) if options.sdk_imports_each_object else {}
    if not options.sdk_imports_each_object:
        imports_by_path[options.output_path] = imports
    report = {
        "version": FORMAT_VERSION,
        "output": decode_text(options.output_path),
        "arch": ctx.target.name,
        "linker": f"probelink-{__version__}",
        "apiListVersion": 0,
        "platform": get_platform_name(options.platform),
        "deploymentVersion": format_version(options.min_version),
        "sdkVersion": format_version(options.sdk_version),
        "inputs": [
            {"path": decode_text(path), "sdkImports": libraries}
            for path, symbols in imports_by_path.items()
            if (libraries := group_by_dylib(ctx, image.dylibs, symbols))
        ],
    }
    with AtomicFile(options.sdk_imports_path) as file:
        file.write(json.dumps(report, indent=2).encode() + b"\n")


def decode_text(name: str) -> str:
    """Return `name` with U+FFFD for each byte that is not UTF-8, which JSON cannot represent."""
    return os.fsencode(name).decode(errors="replace")


def group_by_object(ctx: LinkContext, imports: list[SymbolId]) -> dict[str, Iterable[SymbolId]]:
    """Return the `imports` that the live atoms of each object refer to. The linker's atoms count as the output's."""
    imports_by_object: dict[ObjectId, set[SymbolId]] = {}
    for atom, reloc in find_references(ctx.tables, imports):
        imports_by_object.setdefault(ctx.get_atom_object(atom), set()).add(ctx.tables.relocs.referent[reloc])
    # Stubs and GOT slots repeat the imports of the objects.
    linker_imports = set(imports).difference(*(symbols for obj, symbols in imports_by_object.items() if obj))
    imports_by_path: dict[str, set[SymbolId]] = {}
    for obj, symbols in (imports_by_object | {0: linker_imports}).items():
        imports_by_path.setdefault(ctx.get_object_name(obj) if obj else ctx.options.output_path, set()).update(symbols)
    return dict(imports_by_path)


def group_by_dylib(ctx: LinkContext, dylibs: list[Dylib], imports: Iterable[SymbolId]) -> list[dict[str, object]]:
    """Return the sorted names of `imports` for each install name. A dynamic lookup has no dylib, and is omitted."""
    tables = ctx.tables
    names_by_dylib: dict[str, list[str]] = {}
    for symbol in imports:
        ordinal = tables.symbols.dylib_ordinal[symbol]
        defining_dylib = ctx.dylibs[tables.input_symbols.dylib_index[tables.symbols.input_symbol[symbol]]]
        if install_name := (dylibs[ordinal - 1] if 0 < ordinal <= len(dylibs) else defining_dylib).install_name:
            names_by_dylib.setdefault(install_name, []).append(decode_text(ctx.get_symbol_name(symbol)))
    return [
        {"installName": decode_text(install_name), "symbols": sorted(names)}
        for install_name, names in sorted(names_by_dylib.items())
    ]
