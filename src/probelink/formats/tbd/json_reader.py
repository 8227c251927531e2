"""Converts a JSON stub (version 5) to the documents that the YAML reader returns for version 4."""

import json
import os
lazy from typing import Any

from probelink.errors import FormatError
from probelink.formats.tbd.yaml_reader import TAG_KEY, StubMapping

JSON_STUB_VERSION = 5
# Maps each JSON key to its YAML key.
SYMBOL_KEYS = {
    "global": b"symbols",
    "weak": b"weak-symbols",
    "thread_local": b"thread-local-symbols",
    "objc_class": b"objc-classes",
    "objc_eh_type": b"objc-eh-types",
    "objc_ivar": b"objc-ivars",
}
# Maps each JSON key to (YAML key, JSON key of an entry's value, YAML key of an entry's value).
LIST_KEYS = {
    "reexported_libraries": (b"reexported-libraries", "names", b"libraries"),
    "allowable_clients": (b"allowable-clients", "clients", b"clients"),
    "parent_umbrellas": (b"parent-umbrella", "umbrella", b"umbrella"),
    "rpaths": (b"rpaths", "paths", b"paths"),
}
# Maps each JSON key to (YAML key, JSON key of an entry's value). Only the first entry is used.
SCALAR_KEYS = {
    "install_names": (b"install-name", "name"),
    "current_versions": (b"current-version", "version"),
    "compatibility_versions": (b"compatibility-version", "version"),
    "flags": (b"flags", "attributes"),
}


def parse_json_stub(text: bytes) -> list[StubMapping]:
    """Return a version 4 document for the main library of the stub `text`, and one for each inlined library."""
    try:
        stub = json.loads(text)
        if stub["tapi_tbd_version"] != JSON_STUB_VERSION:
            raise FormatError(f"unsupported stub version {stub['tapi_tbd_version']}")
        return [convert_library(library) for library in [stub["main_library"], *stub.get("libraries", [])]]
    except KeyError as error:
        raise FormatError(f"malformed stub: the key {error} is missing or unknown") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(f"malformed stub: {error}") from None


def pack_strings(value: str | list[str]) -> bytes:
    """Return the string or strings in `value` as concatenated NUL-terminated strings."""
    strings = [value] if isinstance(value, str) else value
    return os.fsencode("\0".join([*strings, ""]))


def convert_library(library: dict[str, Any]) -> StubMapping:
    all_targets = [target_info["target"] for target_info in library["target_info"]]
    document: StubMapping = {TAG_KEY: b"!tapi-tbd\0", b"tbd-version": b"4\0", b"targets": pack_strings(all_targets)}
    for json_key, (yaml_key, json_value_key) in SCALAR_KEYS.items():
        document[yaml_key] = b"".join(pack_strings(entry[json_value_key]) for entry in library.get(json_key, [])[:1])
    for json_key, (yaml_key, json_value_key, yaml_value_key) in LIST_KEYS.items():
        document[yaml_key] = [
            {
                b"targets": pack_strings(entry.get("targets", all_targets)),
                yaml_value_key: pack_strings(entry[json_value_key]),
            }
            for entry in library.get(json_key, [])
        ]
    export_entries = library.get("exported_symbols", []) + library.get("reexported_symbols", [])
    document[b"exports"] = convert_symbols(export_entries, all_targets)
    document[b"undefineds"] = convert_symbols(library.get("undefined_symbols", []), all_targets)
    return document


def convert_symbols(entries: list[dict[str, Any]], all_targets: list[str]) -> list[StubMapping]:
    return [
        {b"targets": pack_strings(entry.get("targets", all_targets)), SYMBOL_KEYS[json_key]: pack_strings(symbols)}
        for entry in entries
        for segment in ("text", "data")
        for json_key, symbols in entry.get(segment, {}).items()
    ]
