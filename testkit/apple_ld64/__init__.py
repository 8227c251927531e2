"""Runs one command line with probelink and with Apple's ld64, and compares the outcomes. See docs/apple-ld64.md."""

import contextlib
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import probelink
from probelink.check import check_paths
from testkit import structure, tools
from testkit.apple_ld64.links import Link
from testkit.apple_ld64.rules import find_rule_name, get_reference_options
from testkit.image_checks import link_unchecked
from testkit.packages import fetch_apple_ld64
from testkit.structure.inputs import list_input_files

LINK_TIMEOUT_SECONDS = 1200


@dataclass
class Comparison:
    differences: list[str] = field(default_factory=list)  # the differences that no rule justifies
    rule_names: set[str] = field(default_factory=set)  # the rules that justify the other differences
    has_images: bool = False  # whether both links succeeded


def _run_linker(linker_path, arguments, directory):
    """Return the error messages of the link, which are empty if it succeeds."""
    process = tools.run(linker_path, *arguments, cwd=directory, check=False, timeout=LINK_TIMEOUT_SECONDS)
    lines = [line.strip() for line in process.stderr.splitlines() if "warning: " not in line]
    status = "crash" if process.returncode < 0 or "Traceback" in process.stderr else "error"
    return f"{status}: {' '.join(lines)}" if process.returncode else ""


def _run_probelink(arguments, directory):
    """Link in this process, and return the error messages, which are empty if the link succeeds."""
    try:
        with contextlib.chdir(directory):
            link_unchecked(*arguments, on_warning=lambda message: None)
    except probelink.ProbelinkError as error:
        return f"error: {' '.join(' '.join(error.args).split())}"
    except Exception as error:  # One crash must not end a run over many programs.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"crash: {error!r} at {frame.filename}:{frame.lineno}"
    return ""


def _check_image(actual_path, reference_path):
    """Return a line for each error of `probelink check` in the actual image whose rule the reference satisfies."""
    if not (errors := check_paths(actual_path).errors):
        return []
    ref_rules = {finding.rule for finding in check_paths(reference_path).errors}
    return [f"check: {finding.rule}: {finding.message}" for finding in errors if finding.rule not in ref_rules]


def compare_links(arguments, directory, output_directory, input_paths, linker_path=None):
    """Link `arguments` in `directory` with both linkers, and return a Comparison.

    The outputs are `output_directory`/actual/image and `output_directory`/ld64/image. `input_paths` lists the objects
    and archives. `linker_path` is an executable to test instead of the imported probelink package.
    """
    actual_path, reference_path = (Path(output_directory, name, "image").absolute() for name in ("actual", "ld64"))
    for path in (actual_path, reference_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    ref_options = get_reference_options(arguments)
    arguments = [*arguments, *structure.LD64_OPTIONS, "-o"]
    ref_error = _run_linker(fetch_apple_ld64(), [*ref_options, *arguments, reference_path], directory)
    if linker_path:
        error = _run_linker(linker_path, [*arguments, actual_path], directory)
    else:
        error = _run_probelink([*arguments, actual_path], directory)
    if error and (not ref_error or error.startswith("crash")):
        lines = [f"outcome: the link fails with {error}"]
    elif ref_error:
        lines = [] if error else [f"outcome: only ld64 fails, with {ref_error}"]
    else:
        lines = structure.diff(actual_path, reference_path, limit=sys.maxsize, inputs=input_paths, is_strict=True)
        lines += _check_image(actual_path, reference_path)
    comparison, link = (
        Comparison(has_images=not error and not ref_error),
        Link(arguments, actual_path, reference_path, input_paths),
    )
    for line in lines:
        if rule_name := find_rule_name(line, link):
            comparison.rule_names.add(rule_name)
        else:
            comparison.differences.append(line)
    return comparison


def compare_workload_links(workload_directory, output_directory, options=()):
    """Return the Comparison for the link.rsp in `workload_directory`, with the additional `options`."""
    arguments = [*(workload_directory / "link.rsp").read_text().splitlines(), *options]
    return compare_links(arguments, workload_directory, output_directory, list_input_files(workload_directory))
