import fcntl
import os
import shutil
import sys

import pytest

from testkit.tools import REPOSITORY_ROOT, run
from tests.install.support import create_build_environment, run_pip

BUILD_INPUTS = "archive_build bin kernel_build src LICENSE MANIFEST.in README.md pyproject.toml setup.py"


@pytest.fixture(scope="session")
def distribution_directory(tmp_path_factory):
    """Return a directory with a git repository of the checkout, its sdist, and a wheel that is built from the sdist.

    The workers of pytest-xdist share it.
    """
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "distribution"
    with directory.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not any(directory.glob("*.whl")):
            shutil.rmtree(directory, ignore_errors=True)
            create_repository(directory / "repository")
            script = f"from setuptools import build_meta; build_meta.build_sdist({str(directory)!r})"
            run(sys.executable, "-c", script, cwd=directory / "repository", env=create_build_environment())
            run_pip("wheel", "--no-build-isolation", "-w", directory, *directory.glob("*.tar.gz"))
    return directory


@pytest.fixture(scope="session")
def wheel(distribution_directory):
    return next(distribution_directory.glob("*.whl"))


def create_repository(directory):
    directory.mkdir(parents=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run(*git, "init", "-q", directory)
    run(*git, f"--git-dir={directory}/.git", "--work-tree=.", "add", *BUILD_INPUTS.split(), cwd=REPOSITORY_ROOT)
    run(*git, "commit", "-qm", "Add the sources", cwd=directory)
    run(*git, "checkout", "-q", ".", cwd=directory)
