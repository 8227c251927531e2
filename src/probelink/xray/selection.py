"""Selects the functions to record by name, and sends the selection to the runtime of the traced program.

The set of loaded binaries is known only to the runtime, which has no symbol table reader. The runtime therefore adds
each binary to the log's binary table, writes a byte to a FIFO, and waits for a response file. That file is the binary's
exclusion table: it has one byte per function ID, which is nonzero if the function must not be recorded.
runtime/binaries.c implements the client side.
"""

import fnmatch
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from probelink.demangle import demangle
from probelink.errors import ProbelinkError
from probelink.formats import xray_log
from probelink.formats.binary import open_binary
from probelink.formats.xray_map import get_function_addresses, read_sleds

REQUEST_FIFO_NAME = "requests"
# Matches a parenthesis, an angle bracket or a space in a demangled name. Operator names and "(anonymous namespace)"
# contain those characters, so they are matched first, as single tokens.
NAME_TOKEN_PATTERN = re.compile(r"\boperator(?:\(\)|[-<=>]+(?: (?=<))?| [^(<]+)|\(anonymous namespace\)|[()<> ]")


def read_function_names(entry: xray_log.Binary) -> list[str]:
    """Return the symbol names of the binary `entry` in function ID order, with "" for a function without a symbol."""
    binary = open_binary(entry.path)
    addresses = get_function_addresses(read_sleds(binary, use_index=False))
    if len(addresses) != entry.function_count or not binary.build_id.startswith(entry.build_id):
        raise ProbelinkError(f"{entry.path}: the build ID or the function count differs from the loaded binary's")
    name_by_address = {function.address: function.name for function in binary.read_functions()}
    return [name_by_address.get(address, "") for address in addresses.values()]


def strip_signature(demangled_name: str) -> str:
    """Return `demangled_name` without its parameter list and, for a function template, without its return type."""
    name_start = nesting_depth = 0
    name_end = len(demangled_name)
    for token in NAME_TOKEN_PATTERN.finditer(demangled_name):
        if not nesting_depth and token[0] == "(":
            # The last top-level parameter list is this function's. An earlier one belongs to an enclosing function.
            name_end = token.start()
        elif not nesting_depth and token[0] == " " and name_end == len(demangled_name):
            name_start = token.end()
        if token[0] in ("(", "<"):
            nesting_depth += 1
        elif token[0] in (")", ">"):
            nesting_depth -= 1
    return demangled_name[name_start:name_end]


class SelectionServer:
    """A context manager that serves exclusion tables through `directory`, on a background thread.

    `warnings` is complete after the context has exited.
    """

    def __init__(
        self, log_fd: int, directory: Path, include_patterns: Sequence[str], exclude_patterns: Sequence[str]
    ) -> None:
        self.log_fd = log_fd
        self.directory = directory
        self.fifo_path = directory / REQUEST_FIFO_NAME
        self.include_patterns = include_patterns
        self.exclude_patterns = exclude_patterns
        self.matchers = {
            pattern: re.compile(fnmatch.translate(pattern)).match for pattern in (*include_patterns, *exclude_patterns)
        }
        self.matched_patterns: set[str] = set()
        self.warnings: list[str] = []
        self.is_stopping = False

    def __enter__(self) -> Self:
        os.mkfifo(self.fifo_path)
        self.fifo_fd = os.open(self.fifo_path, os.O_RDWR)
        self.thread = threading.Thread(target=self.serve_requests, daemon=True)
        self.thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.is_stopping = True
        os.write(self.fifo_fd, b".")  # unblocks the read in serve_requests
        self.thread.join()
        os.close(self.fifo_fd)
        self.warnings += [
            f"no function matches {pattern!r}" for pattern in self.matchers if pattern not in self.matched_patterns
        ]

    def serve_requests(self) -> None:
        try:
            while os.read(self.fifo_fd, 1) and not self.is_stopping:
                self.write_responses()
        except OSError as error:
            self.warnings.append(f"cannot select functions: {error}")
        finally:
            os.unlink(self.fifo_path)  # a runtime stops waiting for its response when it cannot open the FIFO

    def write_responses(self) -> None:
        """Atomically create the response file of each binary in the log that does not have one yet."""
        log_metadata = memoryview(os.pread(self.log_fd, xray_log.CHUNKS_OFFSET, 0))
        for entry in xray_log.read_binaries(log_metadata, xray_log.read_header(log_metadata)):
            response_path = self.directory / str(entry.first_function)
            if not response_path.exists():
                temporary_path = self.directory / "response.tmp"
                temporary_path.write_bytes(self.build_exclusion_table(entry))
                temporary_path.replace(response_path)

    def build_exclusion_table(self, entry: xray_log.Binary) -> bytes:
        try:
            symbol_names = read_function_names(entry)
        except ProbelinkError as error:
            self.warnings.append(f"cannot select functions by name: {error}")
            symbol_names = [""] * entry.function_count
        return bytes([True, *(not self.is_selected(name) for name in symbol_names)])  # function IDs start at 1

    def is_selected(self, symbol_name: str) -> bool:
        """Return whether to record `symbol_name`, and add the patterns that match it to `matched_patterns`."""
        demangled_name = demangle(symbol_name)
        name_variants = {symbol_name, demangled_name, strip_signature(demangled_name)}
        matching_patterns = {pattern for pattern, matcher in self.matchers.items() if any(map(matcher, name_variants))}
        self.matched_patterns |= matching_patterns
        is_included = not self.include_patterns or not matching_patterns.isdisjoint(self.include_patterns)
        return is_included and matching_patterns.isdisjoint(self.exclude_patterns)
