"""The command's output and exit status, its handling of bad input, and images that other tools have modified."""

import gzip
import json
import os
import random
import zipfile

import pytest

from probelink import ProbelinkError
from probelink.check import check_paths
from testkit import tools
from testkit.fuzzing import FUZZ_RUNS, corrupt_bytes
from testkit.project import Project
from tests.check.editor import Editor, create_universal_file
from tests.check.faults import FAULTS
from tests.check.samples import SAMPLES


def write_fault(get_sample, fault_name, path):
    image = Editor(get_sample(FAULTS[fault_name].sample_name))
    FAULTS[fault_name].inject(image)
    path.write_bytes(image.build_contents())


def test_findings_are_printed_and_only_errors_fail(get_sample, tmp_path):
    write_fault(get_sample, "duplicate_rpath-chained", tmp_path / "new")
    write_fault(get_sample, "duplicate_rpath-old", tmp_path / "old")
    assert tools.run_probelink("check", "old", cwd=tmp_path).stdout.endswith("1 image, 0 errors, 1 warning\n")
    result = tools.run_probelink("check", "new", "old", cwd=tmp_path, check=False)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.splitlines() == [
        "new (arm64): error: 2 load commands name /first [duplicate-rpath]",
        "  effect: dyld refuses to load the image",
        "old (x86_64): warning: 2 load commands name /first [duplicate-rpath]",
        "  effect: dyld tolerates this for macos SDK 10.13, but not from SDK 26",
        "2 images, 1 error, 1 warning",
    ]


def test_unprintable_names_are_escaped_in_text_and_kept_in_json(get_sample, tmp_path):
    file_name = os.fsdecode(b'\x1b[2J"\xff')
    write_fault(get_sample, "duplicate_rpath-chained", tmp_path / file_name)
    assert tools.run_probelink("check", ".", cwd=tmp_path, check=False).stdout.startswith(r'./\x1b[2J"\udcff (arm64)')
    result = tools.run_probelink("check", ".", "--json", cwd=tmp_path, check=False)
    location = {"path": f"./{file_name}", "architecture": "arm64"}
    finding = {"rule": "duplicate-rpath", "severity": "error", "message": "2 load commands name /first"}
    assert result.returncode == 1
    assert json.loads(result.stdout) == {
        "images": [{**location, "file_type": "executable"}],
        "findings": [{**location, **finding, "effect": "dyld refuses to load the image"}],
    }


@pytest.mark.quick
def test_path_without_an_image_is_an_error(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "archives").write_bytes(create_universal_file(b"!<arch>\n" + bytes(8)))
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "library.a").write_bytes(b"!<arch>\n")
    (tmp_path / "package.tgz").write_bytes(gzip.compress(b"contents"))
    with zipfile.ZipFile(tmp_path / "package.whl", "w") as wheel:
        wheel.writestr("module.py", "")
    (tmp_path / "directory").mkdir()
    causes = {
        "empty": "an empty file, and contains no little-endian",
        "archives": "a static archive; archives are not checked",
        "library.a": "a static archive; archives are not checked",
        "package.whl": "a ZIP archive; unpack it",
        "package.tgz": "a gzip file; unpack it",
        "directory": "the directory contains no Mach-O image",
        "pipe": "not a regular",
        "absent": "No such",
    }
    for file_name, cause in causes.items():
        with pytest.raises(ProbelinkError, match=f"{file_name}: .*{cause}"):
            check_paths(tmp_path / file_name)
    with pytest.raises(ProbelinkError, match="the directory contains no Mach-O image"):
        check_paths(tmp_path)


def test_uncompiled_kernels_give_the_same_findings(get_sample, uncompiled, tmp_path):
    for sample_name in SAMPLES:
        (tmp_path / sample_name).write_bytes(get_sample(sample_name))
    for seed in range(120):
        (tmp_path / f"fuzzed-{seed}").write_bytes(corrupt_image(get_sample, seed))
    compiled_result = tools.run_probelink("check", tmp_path, check=False)
    assert (compiled_result.stderr, compiled_result.returncode) == ("", 1)
    assert tools.run_probelink("check", tmp_path, source=uncompiled, check=False).stdout == compiled_result.stdout


def corrupt_image(get_sample, seed):
    """Return a sample with a few corrupt bytes. Most of a sample is zero padding, so they are near nonzero bytes."""
    rng = random.Random(seed)
    contents = get_sample(rng.choice(list(SAMPLES)))
    if seed % 10 == 1:
        contents = create_universal_file(contents, get_sample("classic"))
    if seed % 20 == 0:
        return corrupt_bytes(contents, seed)
    start = rng.choice(
        [offset for offset in range(0, len(contents), 32) if contents[offset : offset + 32].strip(b"\0")]
    )
    return contents[:start] + corrupt_bytes(contents[start : start + 32], 5 * seed + 1) + contents[start + 32 :]


def test_corrupt_images_give_findings_and_no_exception(get_sample, tmp_path):
    rule_names = set()
    (tmp_path / "valid").write_bytes(get_sample("old"))  # the directory has an image even if the magic is corrupt
    for seed in range(2 * FUZZ_RUNS):
        (tmp_path / "image").write_bytes(corrupt_image(get_sample, seed))
        try:
            rule_names.update(finding.rule for finding in check_paths(tmp_path).findings)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert len(rule_names) >= 20, rule_names


@pytest.mark.quick
def test_string_pool_that_llvm_strip_misaligns_is_an_error(tmp_path):
    project = Project(tmp_path)
    source = "int puts(const char *); void *get_puts(void) { return puts; }"  # this needs one indirect symbol
    path = project.link("-dylib", project.compile("library.c", source), linker="lld").output_path
    assert check_paths(path).errors == []
    tools.run(tools.get_llvm_tool("llvm-strip"), "-S", path)
    assert [finding.rule for finding in check_paths(path).errors] == ["string-pool-alignment"]
