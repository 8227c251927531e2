import pytest

from probelink.check import check_paths
from tests.check.samples import link_sample


@pytest.fixture(scope="session")
def get_sample(tmp_path_factory):
    """Return a function that returns the contents of a sample, given its name."""
    directory = tmp_path_factory.mktemp("samples")
    return lambda name: link_sample(name, directory)


@pytest.fixture
def check_contents(tmp_path):
    """Return a function that returns the findings for a file with the given contents."""

    def write_and_check(contents):
        (tmp_path / "image").write_bytes(contents)
        return check_paths(tmp_path / "image").findings

    return write_and_check
