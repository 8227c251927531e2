"""Detects the format of an XRay log and opens its reader: probelink's native format, or LLVM's basic, FDR or YAML."""

import os
lazy from typing import Literal

from probelink.errors import FormatError
from probelink.formats import xray_log
from probelink.formats.xray_log.base import FILE_HEADER, MODE_BASIC, MODE_FDR, SIGNATURE_SEARCH_SIZE, LogFile, LogReader
lazy from probelink.formats.xray_log.basic import BasicLogReader
lazy from probelink.formats.xray_log.fdr import FdrLogReader
lazy from probelink.formats.xray_log.native import NativeLogReader
lazy from probelink.formats.xray_log.yaml import YamlLogReader

SUPPORTED_LLVM_VERSIONS = {MODE_BASIC: range(1, 4), MODE_FDR: range(1, 6)}
YAML_SIGNATURE = b"cycle-frequency"

type LogFormat = Literal["native", "basic", "fdr", "yaml"]


def detect_log_format(prefix: bytes) -> LogFormat | None:
    """Return the log format that `prefix`, the first SIGNATURE_SEARCH_SIZE bytes of a file, matches, or None."""
    if prefix.startswith(xray_log.MAGIC):
        return "native"
    if len(prefix) >= FILE_HEADER.size:
        version, mode, _, _ = FILE_HEADER.unpack_from(prefix)
        if version in SUPPORTED_LLVM_VERSIONS.get(mode, ()):
            return "fdr" if mode == MODE_FDR else "basic"
    return "yaml" if YAML_SIGNATURE in prefix else None


def open_log(path: str | os.PathLike[str]) -> LogReader:
    file = LogFile(path)
    match detect_log_format(file.read(0, SIGNATURE_SEARCH_SIZE)):
        case "native":
            return NativeLogReader(file)
        case "basic":
            return BasicLogReader(file)
        case "fdr":
            return FdrLogReader(file)
        case "yaml":
            return YamlLogReader(file)
    raise FormatError("not an XRay log, or its header is truncated" if file.size else "the file is empty")
