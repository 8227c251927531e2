"""Creates an XRay log, and runs a program that writes to it through probelink's XRay runtime."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from probelink.errors import ErrorContext, ProbelinkError
from probelink.formats import xray_log
from probelink.named_tuples import NamedTuple
lazy from probelink.xray.selection import SelectionServer

__all__ = ["Recording", "record"]

LOG_VARIABLE = "PROBELINK_XRAY_LOG"
SELECTION_VARIABLE = "PROBELINK_XRAY_SELECTION"
MEGABYTE = 1 << 20
MAX_RING_MEGABYTES = 1 << 20
SIGNAL_STATUS_BASE = 128  # a shell reports termination by signal N as exit status 128 + N
FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT)  # the terminal sends these to the whole foreground process group

# Descriptions of the log header's `error` field, for the values where os.strerror would be misleading or too general.
ERROR_DESCRIPTIONS = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is exceeded",
    errno.EFBIG: "the log reached the file size limit",
    errno.ENOBUFS: "the program had more live threads than the ring buffer has chunks; increase --keep-last",
    errno.ENOMEM: "the program ran out of memory or address space; limit the log size with --keep-last",
}


class Recording(NamedTuple):
    """The result of `record`."""

    status: int  # the program's exit status, or 128 + N if signal N terminated it
    errors: list[str]  # the reasons why the log is incomplete or was not written
    warnings: list[str]


def record(
    command: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    functions: Sequence[str] = (),
    exclude: Sequence[str] = (),
    keep_last: int | None = None,
) -> Recording:
    """Run `command` with this process's standard streams, and record it and its child processes to the log `output`.

    `functions` and `exclude` are glob patterns that match mangled or demangled symbol names. A function is recorded if
    it matches no pattern in `exclude`, and either `functions` is empty or it matches a pattern in `functions`.
    `keep_last` makes the log a ring buffer of that many megabytes, which overwrites its oldest events. If no
    instrumented binary is loaded, an existing file at `output` is preserved.
    """
    if sys.platform != "linux":
        raise ProbelinkError(f"recording requires Linux, not {sys.platform}")
    if keep_last is not None and not 1 <= keep_last <= MAX_RING_MEGABYTES:
        raise ProbelinkError(
            f"--keep-last {keep_last} is outside the valid range of 1 to {MAX_RING_MEGABYTES} megabytes"
        )
    log_path = Path(os.path.realpath(output))
    environment = {**os.environ, LOG_VARIABLE: str(log_path), SELECTION_VARIABLE: ""}
    selection_warnings: list[str] = []
    with create_log(log_path, keep_last) as log_fd:
        if functions or exclude:
            with (
                tempfile.TemporaryDirectory(prefix="probelink-") as selection_directory,
                SelectionServer(log_fd, Path(selection_directory), functions, exclude) as server,
            ):
                status = run_program(command, {**environment, SELECTION_VARIABLE: selection_directory})
            selection_warnings = server.warnings
        else:
            status = run_program(command, environment)
        with ErrorContext(output):
            header = read_log_header(log_fd)
    if not header.function_count:
        return Recording(status, [format_no_sleds_error(header, status)], [])
    errors = [format_lost_events_error(header, output)] if header.error else []
    return Recording(status, errors, selection_warnings + list_header_warnings(header))


def read_log_header(log_fd: int) -> xray_log.Header:
    return xray_log.read_header(memoryview(os.pread(log_fd, xray_log.HEADER.size, 0)))


def list_header_warnings(header: xray_log.Header) -> list[str]:
    warnings = []
    if header.refused_sleds:
        warnings.append(
            f"{header.refused_sleds:,} sleds were not patched: they contain unexpected instructions, "
            "or the system does not permit writable code pages"
        )
    if not header.allocated and not header.error:
        warnings.append("the log is empty: no selected function was executed")
    return warnings


def format_lost_events_error(header: xray_log.Header, log_path: str | os.PathLike[str]) -> str:
    description = ERROR_DESCRIPTIONS.get(header.error) or os.strerror(header.error)
    return f"{log_path}: {header.lost_events:,} events were lost: {description}"


def format_no_sleds_error(header: xray_log.Header, status: int) -> str:
    """Return the error message for a run that registered no binary in the log and exited with `status`."""
    if header.clock == xray_log.CLOCK_NONE:  # no runtime opened the log
        startup_failure = f"failed to start (exit status {status}), " if status else ""
        return (
            f"nothing was recorded: the program {startup_failure}has no sleds, or is not linked with probelink's "
            "runtime. Compile it with -fxray-instrument and link it with $(probelink xray flags)"
        )
    return (
        "nothing was recorded: the program has no sleds. Compile it with -fxray-instrument, and add "
        "-fxray-instruction-threshold=1 to instrument functions of fewer than 200 instructions"
    )


@contextmanager
def create_log(path: Path, keep_last: int | None) -> Iterator[int]:
    """Create an empty log at `path`, and yield its file descriptor.

    The log is created under its final name, because it remains usable even if this process is killed. If no binary has
    registered in the log when the context exits, the log is deleted and any previous file at `path` is restored.
    """
    backup_path = path.with_name(f".probelink-{os.getpid()}-{threading.get_ident():x}-previous")
    with ErrorContext(f"cannot write {path}"):
        if path.exists() and not path.is_file():
            raise ProbelinkError(f"cannot write {path}: the log must be a regular file, because it is memory-mapped")
        if has_backup := path.exists():
            path.rename(backup_path)
    has_binaries = False
    try:
        with ExitStack() as exit_stack:
            with ErrorContext(f"cannot write {path}"):
                log_fd = exit_stack.enter_context(open(path, "x+b", buffering=0)).fileno()
                write_empty_log(log_fd, keep_last)
            try:
                yield log_fd
            finally:
                with ErrorContext(path):
                    has_binaries = bool(read_log_header(log_fd).function_count)
    finally:
        if has_binaries:
            backup_path.unlink(missing_ok=True)
        elif has_backup:
            backup_path.replace(path)
        elif path.exists():
            path.unlink()


def write_empty_log(log_fd: int, keep_last: int | None) -> None:
    """Write the log header, and preallocate the binary table and, if `keep_last` is set, the ring buffer."""
    file_size = keep_last * MEGABYTE if keep_last else xray_log.CHUNKS_OFFSET
    ring_chunk_count = (file_size - xray_log.CHUNKS_OFFSET) // xray_log.RING_CHUNK_SIZE
    os.posix_fallocate(log_fd, 0, file_size)
    os.pwrite(log_fd, xray_log.HEADER.pack(*xray_log.Header(ring_chunks=ring_chunk_count, extent=file_size)), 0)


def run_program(command: Sequence[str | os.PathLike[str]], environment: dict[str, str]) -> int:
    """Run `command`, and return its exit status as a shell reports it.

    While the program runs, this process forwards FORWARDED_SIGNALS to it and ignores TERMINAL_SIGNALS, so that the
    program's signal dispositions determine whether it terminates.
    """
    process: subprocess.Popen[bytes] | None = None

    def forward_signal(signal_number: int, frame: object) -> None:
        if process is None:
            raise KeyboardInterrupt
        if signal_number in FORWARDED_SIGNALS:
            process.send_signal(signal_number)

    with ExitStack() as exit_stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (*FORWARDED_SIGNALS, *TERMINAL_SIGNALS):
                # An ignored signal, such as SIGHUP under nohup, stays ignored so that the program inherits SIG_IGN.
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    previous_handler = signal.signal(signal_number, forward_signal)
                    exit_stack.callback(signal.signal, signal_number, previous_handler)
        with ErrorContext(f"cannot run {command[0]}"):
            process = subprocess.Popen(command, env=environment, close_fds=False)
        return_code = process.wait()
    return SIGNAL_STATUS_BASE - return_code if return_code < 0 else return_code
