"""Tests that the option table and the defaults assign only declared settings, and that frozen options are read-only."""

import re
from pathlib import Path

import pytest

from probelink.linker.arch.targets import TARGET_NAMES
from probelink.linker.options import actions
from probelink.linker.options.defaults import apply_defaults, select_target
from probelink.linker.options.parser import get_primary_spelling, parse_options
from probelink.linker.options.settings import Options
from probelink.linker.options.table import OPTIONS
from probelink.linker.reports.dependencies import split_command_line

pytestmark = pytest.mark.quick

OPTION_ROWS = [row for rows in OPTIONS.values() for row in rows]
DECLARED_SETTINGS = set(vars(Options()))
# Maps each operand placeholder for which "1" is invalid to a valid value.
VALUES_BY_PLACEHOLDER = {
    "platform": "macos",
    "install_name:path": "name:path",
    "treatment": "error",
    "setting": "DYLD_LIBRARY_PATH=/lib",
    "ignore_dylibs": "ignore_dylibs",
    "none,function": "function",
    "none,function,data,both": "both",
    "alias:symbol": "_alias:_symbol",
    "when": "always",
    "old;new": "a;b",
    "old;new[;object]": "a;b",
    "maximum": "rwx",
    "initial": "rw-",
}


def list_valid_values(spelling):
    if spelling.startswith("--icf="):
        return ["all"]
    return [VALUES_BY_PLACEHOLDER.get(placeholder, "1") for placeholder in re.findall("<([^>]*)>", spelling)]


def test_every_action_assigns_only_declared_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("1").write_text("_symbol _alias\n")  # The file is a valid symbol list, alias list and file list.
    for row in OPTION_ROWS:
        options, spelling, action = Options(), get_primary_spelling(row), row[1]
        options.in_start_lib = spelling == "--end-lib"
        action(options, *list_valid_values(spelling))
        assert set(vars(options)) == DECLARED_SETTINGS, spelling


@pytest.mark.parametrize(
    "output_options", ["-execute", "-dylib", "-bundle", "-r", "-static", "-preload", "-no_new_main"]
)
def test_defaults_assign_only_declared_settings(output_options):
    for architecture in TARGET_NAMES:
        options = parse_options(
            ["main.o", "-arch", architecture, "-platform_version", "ios", "14", "14", output_options]
        )
        apply_defaults(options, select_target(options))
        assert set(vars(options)) == DECLARED_SETTINGS
        # For these settings, None is a final value that the link interprets.
        assert {name for name, value in vars(options).items() if value is None} == {
            *("zippered_platform", "image_base"),
            *("call_graph_sort", "symbol_order_path", "time_trace"),
        }


@pytest.mark.parametrize(
    ("action", "values"),
    [
        (actions.set_values(misspelled=True), []),
        (actions.store_value("misspelled"), ["value"]),
        (actions.store_value("output_path", misspelled=True), ["value"]),
        (actions.append_value("misspelled"), ["value"]),
        (actions.append_value("rpaths", misspelled=True), ["value"]),
        (actions.append_formatted("misspelled", "key={}"), ["value"]),
    ],
)
def test_action_with_an_undeclared_setting_raises(action, values):
    with pytest.raises(AttributeError, match="misspelled"):
        action(Options(), *values)


def test_default_for_an_undeclared_setting_raises():
    with pytest.raises(AttributeError, match="misspelled"):
        Options().fill_unspecified(misspelled=True)


def test_default_does_not_override_an_option():
    options = parse_options(["-no_data_const"])
    options.fill_unspecified(data_const=True, chained_fixups=True)
    assert (options.data_const, options.chained_fixups) == (False, True)


def test_frozen_options_reject_assignment():
    options = parse_options(["-o", "program"])
    options.freeze()
    expected_settings = dict(vars(options))
    with pytest.raises(AttributeError, match="'output_path': the options are frozen"):
        options.output_path = "other"
    with pytest.raises(AttributeError, match="'dead_strip': the options are frozen"):
        options.update_settings(dead_strip=True)
    with pytest.raises(AttributeError, match="'data_const': the options are frozen"):
        options.fill_unspecified(data_const=True)
    assert vars(options) == expected_settings


@pytest.mark.parametrize(
    ("command_line", "expected_index"),
    [
        ("main.o", 0),
        ("-Llib", 0),
        ("-F frameworks", 0),
        ("-syslibroot sdk", 0),
        ("-cache_path_lto cache", 0),
        ("-filelist list,objects", 0),
        ("-bundle_loader program", 0),
        ("-sectcreate __TEXT __plist Info.plist", 2),
        ("-rpath lib", None),
        ("-install_name lib", None),
    ],
)
def test_path_values_are_recognized_by_placeholder(command_line, expected_index):
    [argument] = split_command_line(command_line.split())
    assert argument.path_index == expected_index
