import pytest

from tests.testkit.loader.support import create_reference_project


@pytest.fixture(params=["x86_64", "arm64"])
def arch(request):
    return request.param


@pytest.fixture(params=["-fixup_chains", "-no_fixup_chains"])
def project(request, tmp_path, arch):
    """A project for each fixup format. Its path contains a space and a non-ASCII character."""
    return create_reference_project(tmp_path / "test dïrectory", arch, request.param)


@pytest.fixture
def classic_project(tmp_path, arch):
    """A project that links with classic dyld info instead of chained fixups."""
    return create_reference_project(tmp_path, arch, "-no_fixup_chains")
