"""The generators are deterministic, and their programs are valid for a reference linker."""

import shutil

import pytest

from testkit.project import Project
from testkit.random_programs import AssemblyProgram, CProgram
from testkit.structure import LLD_OPTIONS, diff


def test_seed_determines_the_program():
    def generate_sources(seed):
        program = AssemblyProgram(seed)
        return program.arguments, [unit.lines for unit in program.direct_units + CProgram(seed).units]

    assert generate_sources(1) == generate_sources(1) != generate_sources(2)


@pytest.mark.parametrize(("seed", "arch"), [(0, "arm64"), (1, "x86_64")])
def test_c_program_prints_its_checksum_with_either_fixup_format(tmp_path, seed, arch):
    program, project = CProgram(seed), Project(tmp_path, arch)
    program.compile(project)
    for filename, arguments in program.iterate_links():
        classic_image, chained_image = (
            project.link(*arguments, *LLD_OPTIONS, *options, linker="lld", output_path=options[0][1:])
            for options in (["-no_fixup_chains"], ["-fixup_chains", "-order_file", "order.txt"])
        )
        assert diff(classic_image, chained_image) == []
        shutil.copy(chained_image, tmp_path / filename)
    assert project.run("main").stdout == program.expected_output
