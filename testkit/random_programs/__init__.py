"""Generates seeded random programs, and compares how probelink and Apple's ld64 link them. See docs/apple-ld64.md.

The program for a seed depends on the order of the random choices, so reordering them changes every program.
"""

import shlex
import shutil
from pathlib import Path

from testkit.apple_ld64 import Comparison, compare_links
from testkit.random_programs.assembly_programs import AssemblyProgram
from testkit.random_programs.c_programs import CProgram
lazy from testkit.loader.image import LoadError
lazy from testkit.project import Project, create_sdk


def check_assembly_program(directory, seed, linker_path=None, is_arm64e=False):
    """Build the AssemblyProgram for `seed` in `directory`, and return the Comparison of its links."""
    program, directory = AssemblyProgram(seed, is_arm64e), Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    input_paths = program.write_inputs(directory)
    (directory / "link.rsp").write_text(shlex.join(program.arguments) + "\n")
    return compare_links(program.arguments, directory, directory, input_paths, linker_path)


def check_c_program(directory, seed, linker_path=None, is_arm64e=False):
    """Build the CProgram for `seed` in `directory`, and return a Comparison that covers its images and its output."""
    arch = "arm64e" if is_arm64e else ["arm64", "x86_64"][seed % 2]
    program, project, result = CProgram(seed), Project(directory, arch), Comparison()
    program.compile(project)
    object_paths = list(project.directory.glob("*.o"))
    target_options = ["-arch", project.arch, "-platform_version", "macos", project.version, project.version]
    for filename, arguments in program.iterate_links():
        arguments = [*target_options, "-syslibroot", create_sdk(), *arguments, "-lSystem"]
        output_directory = project.directory / f"{filename}.outputs"
        comparison = compare_links(arguments, project.directory, output_directory, object_paths, linker_path)
        result.differences += comparison.differences
        result.rule_names |= comparison.rule_names
        if not comparison.has_images:
            result.differences.append(f"outcome: {filename} was not linked by both linkers")
            return result
        shutil.copy(output_directory / "actual/image", project.directory / filename)
    result.has_images = True
    result.differences += _check_output(project, program.expected_output)
    return result


def _check_output(project, expected_output):
    """Run `main` in `project`, and return a list with its failure, if it has one."""
    try:
        process = project.run("main", check=False)
    except LoadError as error:
        return [f"run: {str(error).splitlines()[0]}"]
    if (process.returncode, process.stdout) == (0, expected_output):
        return []
    return [f"run: status {process.returncode} and output {process.stdout + process.stderr!r}, not {expected_output!r}"]
