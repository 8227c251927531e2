"""Each image that a test links goes through `probelink check`."""

import pytest

from testkit.image_checks import expect_violations
from testkit.project import Project


@pytest.mark.quick
def test_links_of_the_tests_are_checked(tmp_path):
    project = Project(tmp_path, "x86_64")
    arguments = [project.compile("main.c", "int main(void) {}"), "-pagezero_size", "0"]
    with pytest.raises(AssertionError, match="page-zero: __PAGEZERO has size 0x0"):
        project.link(*arguments)
    with expect_violations("page-zero"):
        project.link(*arguments)
    with pytest.raises(AssertionError, match="no linked image violates"), expect_violations("page-zero"):
        project.link(arguments[0])
