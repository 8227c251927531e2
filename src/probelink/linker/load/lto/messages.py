"""Converts the standard error output of an LLVM program to warnings and errors.

llvm-lto2 does not print the severity of a diagnostic. Each diagnostic of a successful run is therefore a warning,
unless an option requests other output.
"""

lazy import signal

from probelink.errors import print_diagnostic
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.lto.workspace import ProgramResult
lazy from probelink.linker.options.settings import Options

WARNING_PREFIX = "warning: "
NOTE_MARKERS = ("remark: ", "note: ", "(ignoring feature)")
ERROR_MARKERS = ("LLVM ERROR: ", "LTO::run failed: ", "error: ", "libLLVMLTO: ")
INLINE_ASSEMBLY_MARKER = "<inline asm>:"  # such a diagnostic continues with the source line and a caret
# LLVM resets its option -no-pgo-warn-mismatch, so the warnings are identified by their text.
PROFILE_MISMATCH_TEXT = "(hash mismatch)"
# The options of LLVM that print to standard error have one of these prefixes or words.
PRINTING_PREFIXES = ("debug", "time-passes", "stats", "opt-bisect")
PRINTING_WORDS = {"print", "dump", "verbose", "report"}
REMARK_OPTIONS = ("pass-remarks", "pass-remarks-missed", "pass-remarks-analysis")
MAX_ERROR_COUNT = 5


def requests_log(options: Options) -> bool:
    """Return whether `options` make LLVM print text that is not a diagnostic."""
    names = [option.lstrip("-").partition("=")[0] for option in options.llvm_options]
    return options.debug_pass_manager or any(
        name.startswith(PRINTING_PREFIXES) or name in REMARK_OPTIONS or PRINTING_WORDS & {*name.split("-")}
        for name in names
    )


def split_diagnostics(log: str) -> list[str]:
    """Return the first line of each diagnostic in `log`."""
    diagnostics, lines = [], iter(log.split("\n"))
    for line in filter(str.strip, lines):
        diagnostics.append(line)
        if INLINE_ASSEMBLY_MARKER in line:
            next(lines, ""), next(lines, "")
    return diagnostics


def forward_messages(ctx: LinkContext, result: ProgramResult) -> None:
    """Report the output of a successful program."""
    is_log = requests_log(ctx.options)
    if result.output:
        print_diagnostic(result.output.decode(errors="replace").rstrip("\n"))
    for line in result.log.splitlines() if is_log else dict.fromkeys(split_diagnostics(result.log)):
        if PROFILE_MISMATCH_TEXT in line and not ctx.options.warn_profile_mismatch:
            continue
        if line.startswith(WARNING_PREFIX) or not (is_log or any(marker in line for marker in NOTE_MARKERS)):
            ctx.warn(line.removeprefix(WARNING_PREFIX))
        elif is_log or not ctx.options.suppress_warnings:
            print_diagnostic(line)


def get_failure_reason(program_name: str, result: ProgramResult) -> str:
    """Return one line that says why the program `program_name` failed."""
    diagnostics = split_diagnostics(result.log)
    for line in diagnostics:
        for marker in (*ERROR_MARKERS, f"{program_name}: "):
            if marker in line:
                return line.partition(marker)[2].partition("  Try: ")[0]
    if result.exit_status < 0:
        return f"{program_name} crashed ({signal.strsignal(-result.exit_status)})"
    return "; ".join(diagnostics[-MAX_ERROR_COUNT:]) or f"{program_name} exited with status {result.exit_status}"
