"""The `probelink` command. Each subcommand is a module with a `main(arguments) -> int`, imported on demand."""

import os
import sys
lazy import traceback

from probelink import __version__
from probelink.cli.dispatch import run_subcommand
from probelink.cli.startup import configure_fast_imports
from probelink.cli.streams import configure_standard_streams, discard_unwritable_output
from probelink.errors import ProbelinkError, print_diagnostic, print_error

COMMANDS = {
    "link": "link Mach-O files, as ld64.probelink does",
    "check": "check linked images against the rules of dyld and the kernel",
    "dtrace": "generate a header from a provider file, or list the DTrace probes in a file",
    "order": "write an order file from a profile or a trace",
    "xray": "record and analyze XRay traces",
    "pseudo": "dump, check and repair pseudo probes",
    "profgen": "convert perf samples to a sample profile",
}
EXIT_FAILURE = 1
EXIT_INTERNAL_ERROR = 70  # EX_SOFTWARE
EXIT_INTERRUPTED = 130


def main(arguments: list[str]) -> int:
    """Run the command line `arguments`, print any error, and return the exit status."""
    configure_fast_imports()
    configure_standard_streams()
    try:
        return run_command(arguments)
    except ProbelinkError as error:
        return report_errors(*error.args)
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        return EXIT_FAILURE
    except OSError as error:
        return report_errors(format_system_error(error))
    except MemoryError:
        return report_errors("out of memory")
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and "." not in (error.name or "."):  # the archive may lack NumPy
            return report_errors(f"this command needs the Python package {error.name}, which is not installed")
        return report_internal_error(error)
    finally:
        discard_unwritable_output()


def run_command(arguments: list[str]) -> int:
    if arguments[:1] == ["--version"]:
        print(f"probelink {__version__}")
        status = 0
    else:
        status = run_subcommand(__name__, COMMANDS, arguments)
    sys.stdout.flush()
    return status


def format_system_error(error: OSError) -> str:
    """Return a message for an `error` outside any `ErrorContext`, which only `print` and `os.getcwd` should raise."""
    if error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, FileNotFoundError):
        return "the working directory no longer exists"
    return f"cannot write to standard output: {error.strerror}"


def report_errors(*messages: str) -> int:
    for message in messages:
        print_error(message)
    return EXIT_FAILURE


def report_internal_error(error: Exception) -> int:
    """Print the type, the message and the origin of `error`, and its whole traceback if PROBELINK_TRACEBACK is set."""
    if os.environ.get("PROBELINK_TRACEBACK"):
        print_diagnostic("".join(traceback.format_exception(error)))
    origin = traceback.extract_tb(error.__traceback__)[-1]
    print_diagnostic(
        f"probelink: internal error: {type(error).__name__}: {error} "
        f"({os.path.basename(origin.filename)}:{origin.lineno}, in {origin.name})\n"
        f"This is a bug in probelink {__version__}. Set PROBELINK_TRACEBACK=1 to print a traceback for a bug report."
    )
    return EXIT_INTERNAL_ERROR
