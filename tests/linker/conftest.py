import pytest

pytest.register_assert_rewrite("tests.linker.fuzzing", "tests.linker.support")

from tests.linker.support import CheckedProject  # noqa: E402


@pytest.fixture
def project(request, tmp_path):
    """Return a CheckedProject for arm64, or for the target that a `parametrize_*` mark selects."""
    return CheckedProject(tmp_path, *getattr(request, "param", ()))
