"""The host's cache key changes whenever its sources change."""

import shutil

import pytest

from testkit.loader.host import SOURCE_DIRECTORY, compute_cache_key

pytestmark = pytest.mark.quick


@pytest.fixture
def source_directory(tmp_path):
    return shutil.copytree(SOURCE_DIRECTORY, tmp_path / "host", ignore=shutil.ignore_patterns("__pycache__"))


def test_cache_key_depends_on_the_architecture_but_not_on_the_checkout_path(source_directory):
    assert compute_cache_key("arm64", source_directory) == compute_cache_key("arm64") != compute_cache_key("x86_64")


def test_editing_any_source_file_changes_the_cache_key(source_directory):
    keys = [compute_cache_key("arm64", source_directory)]
    for path in source_directory.iterdir():
        path.write_bytes(path.read_bytes() + b"\n")
        keys.append(compute_cache_key("arm64", source_directory))
    assert len(set(keys)) == len(keys) > 1


def test_renaming_a_source_file_changes_the_cache_key(source_directory):
    (source_directory / "threads.c").rename(source_directory / "threads.h")
    assert compute_cache_key("arm64", source_directory) != compute_cache_key("arm64")
