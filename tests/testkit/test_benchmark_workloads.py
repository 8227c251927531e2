"""Tests the parts of the benchmark-only workloads that take little time. The workloads themselves are not built."""

import pytest
import yaml

from testkit import packages
from testkit.generated_sdk import Library, write_stub

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("is_resumable", "expected_names"), [(False, ["second"]), (True, ["first", "second"])])
def test_only_a_resumable_build_keeps_the_files_of_an_interrupted_one(
    tmp_path, monkeypatch, is_resumable, expected_names
):
    def interrupt_build(directory):
        (directory / "first").touch()
        raise InterruptedError

    monkeypatch.setattr(packages, "CACHE_DIRECTORY", tmp_path)
    with pytest.raises(InterruptedError):
        packages.get_cached_directory("key", interrupt_build, is_resumable=is_resumable)
    directory = packages.get_cached_directory("key", lambda path: (path / "second").touch(), is_resumable=is_resumable)
    assert sorted(path.name for path in directory.iterdir()) == expected_names


def test_generated_umbrella_has_its_size_its_inlined_libraries_and_every_export(tmp_path):
    library = Library("Kit", 200, 0.5, inlined_names=["KitCore"], reexported_names=["libobjc"])
    generated_names = write_stub(tmp_path, library, {"_required", "_OBJC_CLASS_$_Required"})
    text = (tmp_path / "System/Library/Frameworks/Kit.framework/Kit.tbd").read_text()
    assert len(text) == pytest.approx(200_000, rel=0.15)
    umbrella, inlined = documents = list(yaml.load_all(text, yaml.CBaseLoader))
    assert umbrella["reexported-libraries"][0]["libraries"] == ["/usr/lib/libobjc.dylib", inlined["install-name"]]
    prefixes = {"symbols": "", "objc-classes": "_OBJC_CLASS_$_", "objc-ivars": "_OBJC_IVAR_$_"}
    exported_names = [
        prefix + name
        for document in documents
        for key, prefix in prefixes.items()
        for name in document["exports"][0][key]
    ]
    assert sorted(exported_names) == sorted([*generated_names, "_required", "_OBJC_CLASS_$_Required"])
