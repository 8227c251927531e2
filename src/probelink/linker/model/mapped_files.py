"""Detects a memory-mapped input that is modified during the link. An input that was copied cannot change."""

import os
import sys
lazy import ctypes
lazy from collections.abc import Callable

from probelink.errors import ProbelinkError, print_error

SIGBUS = 7 if sys.platform == "linux" else 10  # importing the `signal` module takes several milliseconds


class MappedFiles:
    def __init__(self) -> None:
        self.original_statuses: dict[str, os.stat_result] = {}  # keyed by path
        self.sigbus_handler: Callable[[int], None] | None = None

    def add_file(self, path: str, status: os.stat_result) -> None:
        self.original_statuses[path] = status
        if not self.sigbus_handler:
            self.install_sigbus_handler()

    def list_errors(self) -> list[str]:
        changed_paths = filter(self.has_changed, self.original_statuses)
        return [f"{path}: the file changed during the link" for path in changed_paths]

    def has_changed(self, path: str) -> bool:
        """Return whether the file was modified in place. Removing or replacing it does not affect its mapping."""
        try:
            old_status, new_status = self.original_statuses[path], os.stat(path)
        except OSError:
            return False
        return os.path.samestat(old_status, new_status) and (old_status.st_size, old_status.st_mtime_ns) != (
            new_status.st_size,
            new_status.st_mtime_ns,
        )

    def check_unchanged(self) -> None:
        if errors := self.list_errors():
            raise ProbelinkError(*errors)

    def install_sigbus_handler(self) -> None:
        """Report an error and exit if a read past the end of a truncated file raises SIGBUS.

        A handler from the `signal` module would return first, and the faulting instruction would then run again.
        """

        def report_and_exit(_signal_number: int) -> None:
            for message in self.list_errors() or ["a memory-mapped input could not be read during the link"]:
                print_error(message)
            os._exit(1)

        self.sigbus_handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(report_and_exit)
        ctypes.CDLL(None).signal(SIGBUS, self.sigbus_handler)
