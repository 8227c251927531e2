"""Finds the tests of a suite, and translates their lit directives to shell commands."""

import errno
import os
import platform
import re
import sys

TEST_SUFFIXES = (".ll", ".s", ".test", ".yaml")
DIRECTIVE_PATTERN = re.compile(r"\b(RUN|REQUIRES|UNSUPPORTED):(.*)")


def find_tests(suite_directory):
    """Return the name of each test, which is its path relative to `suite_directory`."""
    paths = (path.relative_to(suite_directory) for path in suite_directory.rglob("*"))
    return sorted(str(path) for path in paths if path.suffix in TEST_SUFFIXES and "Inputs" not in path.parts)


def read_directives(test_path, keyword):
    """Return {line number: text} for the directives `keyword`. A trailing backslash joins one with the next."""
    directives, first_line, text = {}, 0, ""
    for line_number, line in enumerate(test_path.read_text(errors="surrogateescape").split("\n"), 1):
        if (match := DIRECTIVE_PATTERN.search(line)) and match[1] == keyword:
            first_line, text = first_line or line_number, text + match[2].strip()
            if text.endswith("\\"):
                text = text[:-1] + " "
            else:
                directives[first_line], first_line, text = text, 0, ""
    return directives


def list_features():
    """Return the lit features of Debian's build of LLVM.

    `non-root-user` is never included, so that the same tests run for every user.
    """
    targets = ["x86", "aarch64", "arm", f"target={platform.machine()}-pc-linux-gnu"]
    return [*targets, "llvm-64-bits", "thread_support", "system-linux"]


def has_feature(term):
    """Return whether `term` holds. It is a feature with an optional `!` before it and {{regular expressions}} in it."""
    if term.startswith("!"):
        return not has_feature(term[1:])
    parts = re.split(r"\{\{(.*?)\}\}", term)
    pattern = "".join(part if index % 2 else re.escape(part) for index, part in enumerate(parts))
    return any(re.fullmatch(pattern, feature) for feature in list_features())


def is_supported(test_path):
    """Return whether all REQUIRES conditions of the test hold, and none of its UNSUPPORTED conditions does."""

    def evaluate_conditions(keyword):
        conditions = [part for text in read_directives(test_path, keyword).values() for part in text.split(",")]
        return [all(has_feature(term.strip()) for term in condition.split("&&")) for condition in conditions]

    return all(evaluate_conditions("REQUIRES")) and not any(evaluate_conditions("UNSUPPORTED"))


def list_substitutions(suite_directory, test_path, temporary_path):
    """Return the value of each %name in a RUN line, as the suite's lit configuration defines it."""
    sdks = suite_directory / "Inputs"
    macos = f"ld64.lld -arch x86_64 -platform_version macos 11.0 11.0 -syslibroot {sdks}/MacOSX.sdk"
    watchos = f"ld64.lld -lSystem -arch arm64_32 -platform_version watchos 7.0 8.0 -syslibroot {sdks}/WatchOS.sdk"
    return {
        "lld": f"{macos} -lSystem -fatal_warnings",
        "no-lsystem-lld": f"{macos} -fatal_warnings",
        "no-fatal-warnings-lld": f"{macos} -lSystem",
        "lld-watchos": f"{watchos} -fatal_warnings",
        "no-fatal-warnings-lld-watchos": watchos,
        "no-arg-lld": "ld64.lld",
        "python": sys.executable,
        "errc_ENOENT": f"'{os.strerror(errno.ENOENT)}'",
        "s": str(test_path),
        "S": str(test_path.parent),
        "p": str(test_path.parent),
        "t": str(temporary_path),
        "/t": str(temporary_path),
        ":t": str(temporary_path).removeprefix("/"),
        "%": "%",
    }


def read_commands(suite_directory, test_name, temporary_path):
    """Return {line number: bash command} for the RUN lines of a test. `temporary_path` is the value of %t."""
    test_path = suite_directory / test_name
    substitutions = list_substitutions(suite_directory, test_path, temporary_path)
    pattern = re.compile(f"%({'|'.join(map(re.escape, sorted(substitutions, key=len, reverse=True)))})")
    return {
        line_number: escape_expansions(pattern.sub(lambda match: substitutions[match[1]], text))
        for line_number, text in read_directives(test_path, "RUN").items()
    }


def escape_expansions(command):
    """Escape each `$` and backquote outside single quotes, because lit's shell expands neither."""

    def escape_token(match):
        return match[0] if match[0][0] in "'\\" else re.sub(r"(?<!\\)[$`]", r"\\\g<0>", match[0])

    return re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|[$`]""", escape_token, command)
