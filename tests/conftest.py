import pytest

import probelink
from testkit.image_checks import check_linked_images, link_and_check
from testkit.tools import copy_uncompiled

probelink.link = link_and_check


@pytest.fixture
def checked_outputs(tmp_path):
    """After the test, pass each image in `tmp_path` through `probelink check`, since other programs ran the links."""
    yield
    check_linked_images(tmp_path)


@pytest.fixture(scope="session")
def uncompiled(tmp_path_factory):
    """Return a directory with a copy of the probelink package whose kernels run as plain Python."""
    return copy_uncompiled(tmp_path_factory.mktemp("uncompiled"))
