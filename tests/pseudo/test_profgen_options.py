"""Tests the switch syntax of `probelink profgen`, and its check that the output file is not an input."""

import pytest

from probelink.cli.profgen import create_parser
from testkit.tools import run_probelink
from tests.pseudo.support import get_error_message

pytestmark = pytest.mark.quick

INPUT_OPTIONS = ["--binary", "--perfscript", "--perfdata", "--unsymbolized-profile"]


def parse_arguments(*arguments):
    return create_parser().parse_options(["--binary", "program", "--ps", "script", *arguments, "-o", "profile"])


@pytest.mark.parametrize(
    "name, default", [("trim-cold-profile", False), ("csspgo-preinliner", True), ("csprof-merge-cold-context", None)]
)
@pytest.mark.parametrize(
    "syntax, expected",
    [
        ("--{}", True),
        ("-{}", True),
        ("--{}=1", True),
        ("--{} true", True),
        ("--{}=0", False),
        ("-{}=false", False),
        ("--{} 0", False),
        ("-{} 0", False),
    ],
)
def test_switch_accepts_llvm_syntax(name, default, syntax, expected):
    default_values, field = vars(parse_arguments()), name.replace("-", "_")
    assert default_values[field] is default
    assert vars(parse_arguments(*syntax.format(name).split())) == default_values | {field: expected}


@pytest.mark.parametrize("argument", ["--use-offset=2", "--threads=0", "--threads=two", "--compress-recursion=-2"])
def test_invalid_option_value_is_a_usage_error(argument, capsys):
    with pytest.raises(SystemExit) as exit_info:
        parse_arguments(argument)
    assert exit_info.value.code == 2
    assert f"argument {argument.partition('=')[0]}:" in capsys.readouterr().err


@pytest.mark.parametrize(
    "option, use_symlink", [*((option, False) for option in INPUT_OPTIONS), ("--perfscript", True)]
)
def test_output_that_is_an_input_is_rejected(tmp_path, option, use_symlink):
    input_paths = {name: tmp_path / name.removeprefix("--") for name in INPUT_OPTIONS}
    for path in input_paths.values():
        path.write_text("original contents")
    output_path = input_paths[option]
    if use_symlink:
        (output_path := tmp_path / "symlink").symlink_to(input_paths[option])
    arguments = [f"{name}={path}" for name, path in input_paths.items()]
    result = run_probelink("profgen", *arguments, "-o", output_path, check=False)
    assert f"{output_path}: the output file is also an input" in get_error_message(result)
    assert input_paths[option].read_text() == "original contents"
