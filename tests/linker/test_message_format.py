"""Tests demangling, color and escaping in messages, the errors for missing inputs, and -why_live for imports."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

import probelink
from testkit import tools
from tests.linker.dylib_inputs import write_stub
from tests.linker.error_messages import compile_references, find_hints, list_errors

ESCAPE = "\x1b"


def run_on_terminal(arguments, **variables):
    """Link `arguments` with a pseudo-terminal as standard error, and return what is printed there."""
    env = {"PYTHONPATH": str(tools.SOURCE_DIRECTORY), "TERM": "xterm", **variables}
    controller, terminal = pty.openpty()
    subprocess.run([sys.executable, "-m", "probelink", "link", *arguments], stderr=terminal, env=env, check=False)
    os.close(terminal)
    output = b""
    with open(controller, "rb", buffering=0) as file, suppress(OSError):  # Linux reports the end as EIO
        while chunk := file.read(4096):
            output += chunk
    return output.decode().replace("\r\n", "\n")


@pytest.mark.quick
def test_cxx_and_rust_names_are_demangled_unless_disabled(project):
    names = {
        "__ZN3app6helperEl": "app::helper(long)",
        "____Z4workv_block_invoke": "invocation function for block in work()",
        "__RNvCs1234_5crate5parse": "crate::parse",
        "__ZN44_$LT$app..Item$u20$as$u20$core..fmt..Rep$GT$3fmt17h0123456789abcdefE": (
            "<app::Item as core::fmt::Rep>::fmt::h0123456789abcdef"
        ),
        "_plain": "_plain",
        "_Z4fakev": "_Z4fakev",
        "__Z" + "1fP" * 10 + "P" * 100_000: "__Z" + "1fP" * 10 + "P" * 100_000,
    }
    user = compile_references(project, *names)
    assert set(find_hints(project, user)) == set(find_hints(project, user, "-demangle")) == set(names.values())
    assert set(find_hints(project, user, "-demangle", "-no_demangle")) == set(names)


def test_reports_keep_mangled_names(project):
    archive = project.create_archive("liba.a", project.compile("draw.cpp", "void draw(int) {}"))
    user = project.compile("main.cpp", "void draw(int); int main() { draw(1); }")
    arguments = user, archive, "-map", "map", "-why_load", "-dead_strip", "-why_live", "*draw*"
    for options, name in ([], "__Z4drawi"), (["-demangle"], "draw(int)"):
        lines = project.link(*arguments, *options).stdout.splitlines()
        assert [line.split()[0] for line in lines] == [name, name, "_main"]
    assert "] __Z4drawi\n" in (project.directory / "map").read_text()


def test_color_follows_the_terminal_the_environment_and_the_options(project):
    arguments = project.build_arguments(compile_references(project, "_printg"), "-L/absent")
    plain = run_on_terminal(arguments, NO_COLOR="1")
    assert ESCAPE not in plain
    colored = run_on_terminal(arguments)
    assert colored == (
        plain.replace("warning: ", "\x1b[1;35mwarning:\x1b[0m \x1b[1m")
        .replace("-L/absent", "-L/absent\x1b[0m")
        .replace("error: undefined symbol: _printg", "\x1b[1;31merror:\x1b[0m \x1b[1mundefined symbol: _printg\x1b[0m")
        .replace("hint:", "\x1b[1;36mhint:\x1b[0m")
    )
    assert run_on_terminal(arguments, TERM="dumb") == run_on_terminal([*arguments, "--no-color-diagnostics"]) == plain
    assert tools.run_probelink("link", *arguments, check=False, env={"TERM": "xterm"}).stderr == plain
    forced = tools.run_probelink("link", "--color-diagnostics", *arguments, check=False, env={"NO_COLOR": "1"})
    assert forced.stderr == colored


def test_color_option_applies_to_an_error_in_an_earlier_option(project):
    assert ESCAPE not in run_on_terminal(["-unknown_option", "--color-diagnostics=never"])
    assert ESCAPE in project.get_link_error("-unknown_option", "--color-diagnostics=always")
    assert "'rarely' is not one of auto, always, never" in project.get_link_error("--color-diagnostics=rarely")


def test_python_api_messages_have_no_color(project):
    warnings = []
    with pytest.raises(probelink.ProbelinkError) as error:
        arguments = compile_references(project, "_printg"), "-L/absent", "--color-diagnostics=always"
        probelink.link(*project.build_arguments(*arguments), on_warning=warnings.append)
    assert len(warnings) == 1 and ESCAPE not in "".join([*warnings, *error.value.args])


def test_control_characters_in_names_are_escaped(project):
    user = compile_references(project, "_a12345b")
    user.write_bytes(user.read_bytes().replace(b"12345", b"\x1b[2J\n"))
    user = user.rename(user.with_name("bell\a.o"))
    assert project.get_link_error(user, "-L\x1b]0;title").splitlines() == [
        r"probelink: warning: directory not found for option -L\x1b]0;title",
        r"probelink: error: undefined symbol: _a\x1b[2J\nb",
        r">>> referenced by bell\x07.o: ltmp1+0x0",
    ]


@pytest.mark.quick
def test_all_missing_inputs_are_reported_once(project):
    main_object, absent_object = compile_references(project), project.directory / "absent.o"
    arguments = "-lone", main_object, absent_object, "-weak_framework", "Kit", "-lone", "-needed-ltwo"
    assert list_errors(project, *arguments, "-force_load", project.directory / "libthree.a") == [
        "library not found: -lone",
        "absent.o: No such file or directory",
        "framework not found: Kit",
        "library not found: -ltwo",
        "libthree.a: No such file or directory",
    ]
    assert list_errors(project, project.directory, "-lone") == [
        f"{project.directory}: not a regular file",
        "library not found: -lone",
    ]
    assert list_errors(project, *arguments, "--error-limit=1")[1] == "and 3 more errors; --error-limit=0 shows all"


def test_missing_library_has_a_hint(project):
    write_stub(project, "zip", ["_zip"])
    errors = list_errors(project, f"-L{project.directory}", "-llibzip", "-lzip.a", "-framework", "zip")
    assert [error.splitlines()[1] for error in errors] == [">>> hint: -lzip would find libzip.tbd"] * 3
    arguments = "-arch", "arm64", "-platform_version", "macos", "13", "13", "-Z", "-lSystem"
    with pytest.raises(probelink.ProbelinkError, match="hint: the link has no SDK; pass -syslibroot"):
        probelink.link(*arguments)
    with pytest.raises(probelink.ProbelinkError, match="hint: the -syslibroot /absent is not a directory"):
        probelink.link(*arguments, "-syslibroot", "/absent")


def test_why_live_prints_the_chain_of_an_import_as_ld64_does(project):
    source = """int puts(const char *), putchar(int), lookup(void);
        int greet(void) { return puts("text") + lookup(); } int unused(void) { return putchar(1); }
        int main(void) { return greet(); }"""
    arguments = project.compile("main.c", source), "-dead_strip", "-U", "_lookup", "-why_live"

    def list_chain(text):
        return [line.partition(" from ")[0] for line in text.splitlines() if " from " in line]

    report = project.link(*arguments, "_put*").stdout
    expected = project.link(*arguments, "_put*", linker="ld64").stderr
    assert list_chain(report) == list_chain(expected)[:-1] == ["_puts", "  _greet", "    _main"]  # ld64 repeats a root
    assert report.splitlines()[0].endswith("/libSystem.tbd")
    assert project.link(*arguments, "_lookup").stdout.startswith("_lookup from a dynamic lookup\n  _greet from ")
