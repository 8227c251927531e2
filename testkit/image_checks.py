"""Passes each image that a test links through `probelink check`, and fails the test on an unexpected finding."""

import functools
import os
from contextlib import chdir, contextmanager
from pathlib import Path

import probelink
from probelink.check import check_paths, find_macho_files
from probelink.check.findings import RULES
from probelink.linker.options.parser import expand_response_files

ALL_RULES = tuple(RULES)
# The tests replace `probelink.link` with `link_and_check`. The original is for callers that judge the findings.
link_unchecked = probelink.link

# For each active `allow_violations` block, the names of its rules and the names of those that were violated.
_active_scopes = []


@contextmanager
def allow_violations(*rule_names):
    """Let the images that are linked in this block violate `rule_names`, and yield the set of those that they do."""
    assert set(rule_names) <= RULES.keys(), f"unknown rules: {set(rule_names) - RULES.keys()}"
    violated_names = set()
    _active_scopes.append((rule_names, violated_names))
    try:
        yield violated_names
    finally:
        _active_scopes.pop()


@contextmanager
def expect_violations(*rule_names):
    """Like `allow_violations`, but also assert that each rule is violated. This can decorate a test."""
    with allow_violations(*rule_names) as violated_names:
        yield
    assert violated_names == set(rule_names), f"no linked image violates {set(rule_names) - violated_names}"


def check_linked_image(path):
    """Assert that the image at `path` violates only the rules that an enclosing `allow_violations` block names."""
    unexpected_lines = []
    for finding in check_paths(path).findings:
        matching_sets = [violated_names for rule_names, violated_names in _active_scopes if finding.rule in rule_names]
        for violated_names in matching_sets:
            violated_names.add(finding.rule)
        if not matching_sets:
            unexpected_lines.append(f"{finding.rule}: {finding.message}")
    assert not unexpected_lines, f"probelink check {path}: {'; '.join(unexpected_lines)}"


def check_linked_images(directory):
    """Check each image under `directory`, for a test whose links a build system or a compiler driver runs."""
    for path in find_macho_files(os.fspath(directory)):
        check_linked_image(path)


def check_link_output(arguments, directory=None):
    """Check the output of a successful link of `arguments` in `directory`, unless it is bitcode or a special file."""
    arguments = [os.fsdecode(argument) for argument in arguments]
    if "-o" not in arguments:
        with chdir(directory or "."):
            arguments = list(expand_response_files(arguments))
    output_names = ["a.out", *(arguments[index + 1] for index, name in enumerate(arguments[:-1]) if name == "-o")]
    output_path = Path(directory or ".", output_names[-1])
    if output_path.is_file() and not output_path.is_relative_to("/dev") and "--lto-emit-llvm" not in arguments:
        check_linked_image(output_path)


@functools.wraps(link_unchecked)
def link_and_check(*arguments, **options):
    link_unchecked(*arguments, **options)
    check_link_output(arguments)
