from functools import cache

import pytest

from tests.testkit.structure.samples import Sample


@pytest.fixture(scope="session")
def get_sample(tmp_path_factory):
    """A function that returns the Sample for an architecture, and compiles it only once."""
    return cache(lambda arch: Sample(tmp_path_factory.mktemp(arch), arch))
