from functools import cache
from pathlib import Path

import pytest

from probelink.xray.flags import link_flags
from testkit.tools import get_llvm_tool, run
from tests.xray.reading.support import INSTRUMENT_FLAGS, LLVM_MODE_ENVIRONMENTS, Recording, record_with_llvm, run_xray

SCENARIOS_SOURCE = Path(__file__).with_name("scenarios.cpp")


@pytest.fixture(scope="session")
def record_scenario(tmp_path_factory):
    """A cached function that records a scenario of scenarios.cpp in a log format, and returns the `Recording`.

    The formats "basic" and "fdr" use LLVM's runtime, and "native" uses probelink's.
    """

    @cache
    def build_program(is_native):
        path = tmp_path_factory.mktemp("program") / "scénario one"
        flags = link_flags(compiler=str(get_llvm_tool("clang"))) if is_native else ["-DWITH_FDR"]
        run(get_llvm_tool("clang++"), *INSTRUMENT_FLAGS, SCENARIOS_SOURCE, *flags, "-o", path)
        return path

    @cache
    def record_log(scenario, log_format):
        directory = tmp_path_factory.mktemp(scenario)
        if log_format in LLVM_MODE_ENVIRONMENTS:
            return record_with_llvm(directory, build_program(is_native=False), scenario, mode=log_format)
        program = build_program(is_native=True)
        run_xray("record", "-o", directory / "log", "--", program, scenario, check=scenario != "raise_sigkill")
        return Recording(directory / "log", program, is_native=True)

    return record_log
