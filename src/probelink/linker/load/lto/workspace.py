"""A temporary directory and a process group for LLVM's programs. Neither outlives the linker.

LLVM stores its options in global variables, exits on an invalid option, and can crash on malformed bitcode. Running it
in another process isolates the linker, and any program that embeds it, from these effects. This module uses `os`
directly, because importing `subprocess` and `tempfile` takes as long as a small link.
"""

import os
import resource
import sys
from itertools import count
lazy from collections.abc import Iterable, Mapping

from probelink.errors import ErrorContext
from probelink.files import get_working_directory, read_bytes
lazy from probelink.linker.load.lto.modules import BitcodeModule

SIGKILL = 9
SIGTERM = 15
STDIN, STDOUT, STDERR = 0, 1, 2
WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
PRIVATE_MODE = 0o700
TEMPORARY_DIRECTORY_VARIABLES = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")
PROCESS_RELATIVE_DIRECTORIES = ("/dev/", "/proc/")  # a path such as /dev/fd/3 names another file in another process
# A corrupt count field can make LLVM allocate an arbitrary amount of memory. Valid bitcode needs far less than this.
BASE_MEMORY_LIMIT = 4 << 30
MEMORY_PER_BITCODE_BYTE = 1000
CRASH_REPORT_SETTINGS = {"LLVM_DISABLE_SYMBOLIZATION": "1", "LLVM_DISABLE_CRASH_REPORT": "1"}


class ProgramResult:
    def __init__(self, exit_status: int, output: bytes, log: str) -> None:
        self.exit_status = exit_status  # the negated signal number if the program crashed
        self.output, self.log = output, log  # its standard output and its standard error


class Workspace:
    """A context manager that creates the directory, and at its exit kills the programs and removes the directory."""

    def __init__(self) -> None:
        self.directory = os.path.join(find_temporary_directory(), f"lto-{os.urandom(6).hex()}")
        self.empty_path = self.get_path("empty")  # it replaces /dev/null, which a build sandbox may lack
        self.module_paths: dict[BitcodeModule, str] = {}
        self.memory_limit = BASE_MEMORY_LIMIT
        self.file_numbers = count()
        self.running_programs: set[int] = set()

    def __enter__(self) -> Workspace:
        with ErrorContext(f"cannot create the temporary directory {self.directory}"):
            os.mkdir(self.directory, PRIVATE_MODE)
        read_end, self.watchdog_pipe = os.pipe()
        try:
            redirections = [(os.POSIX_SPAWN_DUP2, read_end, STDIN), *redirect_output(self.empty_path, self.empty_path)]
            self.process_group = spawn_program(format_script_command("watchdog.py", self.directory), redirections, 0)
        except BaseException:
            self.release_resources()
            raise
        finally:
            os.close(read_end)
        return self

    def __exit__(self, *_: object) -> None:
        for process_id in (*self.running_programs, self.process_group):
            os.kill(process_id, SIGKILL)
            wait_for_exit(process_id)
        self.release_resources()

    def release_resources(self) -> None:
        os.close(self.watchdog_pipe)
        with ErrorContext(f"cannot remove the temporary directory {self.directory}"):
            for name in os.listdir(self.directory):
                os.unlink(self.get_path(name))
            os.rmdir(self.directory)

    def get_path(self, name: str) -> str:
        return f"{self.directory}/{name}"

    def create_path(self, suffix: str) -> str:
        """Return a path that no other call returns."""
        return self.get_path(f"{suffix}-{next(self.file_numbers)}")

    def write_file(self, path: str, parts: Iterable[bytes | bytearray | memoryview]) -> str:
        """Write `parts` to `path`, and return `path`."""
        with ErrorContext(f"cannot write {path}"), open(path, "xb") as file:
            file.writelines(parts)
        return path

    def add_modules(self, modules: list[BitcodeModule], patched_contents: Mapping[BitcodeModule, bytearray]) -> None:
        """Create the file of each of `modules`, at the path that `assign_module_paths` selected."""
        working_directory = get_working_directory()
        for module in modules:
            path = self.module_paths[module]
            source_path = os.path.join(working_directory, module.path)
            self.memory_limit += MEMORY_PER_BITCODE_BYTE * len(module.contents)
            with ErrorContext(module.name):
                if module.path and module not in patched_contents and can_share_file(source_path, module.contents):
                    os.symlink(source_path, path)
                    continue
            self.write_file(path, [patched_contents.get(module, module.contents)])

    def assign_module_paths(self, modules: list[BitcodeModule]) -> None:
        """Select a path for each of `modules`, which LLVM uses as its identifier.

        ThinLTO imports from modules in the order of their identifiers, so the paths sort as the real names do.
        """
        digit_count = len(str(len(modules)))
        for rank, module in enumerate(sorted(modules, key=lambda module: os.fsencode(module.identifier))):
            self.module_paths[module] = self.get_path(f"{rank:0{digit_count}}")

    def restore_module_names(self, text: str) -> str:
        """Return `text` with the identifier of each module in place of its path in the workspace."""
        if not self.module_paths or self.directory not in text:
            return text
        identifiers = {os.path.basename(path): module.identifier for module, path in self.module_paths.items()}
        length, prefix = len(next(iter(identifiers))), self.get_path("")
        first_part, *parts = text.split(prefix)
        return first_part + "".join([identifiers.get(p[:length], prefix + p[:length]) + p[length:] for p in parts])

    def run_program(self, command: list[str], settings: Mapping[str, str] | None = None) -> ProgramResult:
        """Run `command` with the additional environment variables `settings`. Several threads may call this."""
        output_path, log_path = self.create_path("output"), self.create_path("log")
        redirections = [
            (os.POSIX_SPAWN_OPEN, STDIN, self.empty_path, os.O_RDONLY, 0),
            *redirect_output(output_path, log_path),
        ]
        settings = {"TMPDIR": self.directory, **(settings or {})}  # libLTO creates a temporary object file
        process_id = spawn_program(command, redirections, self.process_group, settings)
        self.running_programs.add(process_id)
        limit_resources(process_id, self.memory_limit)
        exit_status = wait_for_exit(process_id)
        self.running_programs.remove(process_id)
        log = self.restore_module_names(os.fsdecode(read_bytes(log_path)))
        return ProgramResult(exit_status, read_bytes(output_path), log)


def get_configured_temporary_directory() -> str:
    return next(filter(None, map(os.environ.get, TEMPORARY_DIRECTORY_VARIABLES)), "/tmp")


def find_temporary_directory() -> str:
    """Return the absolute path of a writable directory. The arguments of llvm-lto2 cannot have a comma in a path."""
    for directory in map(os.path.abspath, (get_configured_temporary_directory(), "/tmp", "/var/tmp")):
        if "," not in directory and os.path.isdir(directory) and os.access(directory, os.W_OK):
            return directory
    return get_working_directory()


def can_share_file(path: str, contents: memoryview) -> bool:
    """Return whether another process finds exactly `contents` at `path`, and not a universal file that includes it."""
    return not path.startswith(PROCESS_RELATIVE_DIRECTORIES) and os.stat(path).st_size == len(contents)


def format_script_command(script_name: str, *arguments: str) -> list[str]:
    """Return the command that runs a script of this package, isolated from the environment's Python settings."""
    return [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), script_name), *arguments]


def redirect_output(output_path: str, log_path: str) -> list[tuple[object, ...]]:
    paths = {STDOUT: output_path, STDERR: log_path}
    return [(os.POSIX_SPAWN_OPEN, descriptor, path, WRITE_FLAGS, PRIVATE_MODE) for descriptor, path in paths.items()]


def spawn_program(
    command: list[str],
    redirections: list[tuple[object, ...]],
    process_group: int,
    settings: Mapping[str, str] | None = None,
) -> int:
    """Start `command` in `process_group`, or in a new group if that is 0, and return its process ID."""
    environment = {**os.environ, **CRASH_REPORT_SETTINGS, **(settings or {})}
    with ErrorContext(f"cannot run {command[0]}"):
        return os.posix_spawn(
            command[0],
            command,
            environment,
            file_actions=redirections,
            setpgroup=process_group,
            setsigdef=[SIGTERM],
            setsigmask=[],
        )


def wait_for_exit(process_id: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    except ChildProcessError:  # the process ignores SIGCHLD, so the system discarded the status
        return 0


def limit_resources(process_id: int, memory_limit: int) -> None:
    """Disable core dumps, and set RLIMIT_DATA unless it is inherited. Only Linux can; xnu refuses such a limit."""
    if not hasattr(resource, "prlimit"):
        return
    try:
        resource.prlimit(process_id, resource.RLIMIT_CORE, (0, 0))
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if soft_limit == resource.RLIM_INFINITY:
            resource.prlimit(process_id, resource.RLIMIT_DATA, (memory_limit, hard_limit))
    except OSError:  # the process has exited, or a sandbox forbids the call
        pass
