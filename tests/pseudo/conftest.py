"""Each fixture returns a directory that contains `program` and its samples, `stacks.perf` and `flat.perf`."""

import pytest

from testkit.profgen_programs import get_sampled_containers, record_samples
from tests.pseudo.support import build_coroutine, build_with_probes, get_sampled_lua


@pytest.fixture(scope="session")
def containers_directory():
    return get_sampled_containers(round_count=3, period=23)


@pytest.fixture(scope="session")
def lua_directory():
    return get_sampled_lua()


@pytest.fixture(scope="session")
def driver_directory(tmp_path_factory):
    """A small position-independent executable, built from driver.c and library.c."""
    directory = tmp_path_factory.mktemp("naïve directory")
    record_samples(build_with_probes(directory / "program", "driver.c", "library.c"), "400", period=19)
    return directory


@pytest.fixture(scope="session")
def coroutine_directory(tmp_path_factory):
    """A coroutine compiled by clang 21, which emits orphan GUIDs for it."""
    directory = tmp_path_factory.mktemp("coroutine")
    record_samples(build_coroutine(directory, clang_version=21), period=101)
    return directory
