import pytest

from probelink.errors import ProbelinkError
from probelink.formats.profdata import read_profile
from testkit.fuzzing import FUZZ_RUNS, corrupt_bytes
from testkit.ordering import read_sqlite_traces, write_profile
from testkit.tools import get_llvm_tool, run

pytestmark = pytest.mark.quick

TRACES = [["main", "a.c;helper", "-[View draw:in:]", "main"], ["größe", "main"]]


def read_weights_and_traces(path):
    profile = read_profile(path)
    return profile.weights, [[profile.names[name_index] for name_index in trace] for trace in profile.traces]


@pytest.fixture
def profile_path(tmp_path):
    return write_profile(tmp_path / "app.profdata", TRACES, [7, 2])


def test_indexed_and_text_formats_yield_the_same_traces_and_weights(profile_path):
    assert (
        read_weights_and_traces(profile_path)
        == read_weights_and_traces(profile_path.with_suffix(".proftext"))
        == ([7, 2], TRACES)
    )


def test_sqlite_traces_round_trip_through_each_llvm_profdata_format(tmp_path):
    indexed_path = write_profile(tmp_path / "sqlite.profdata", read_sqlite_traces())
    text_path, previous_version_path = tmp_path / "text", tmp_path / "previous-version"
    run(get_llvm_tool("llvm-profdata"), "merge", "--text", indexed_path, "-o", text_path)
    run(get_llvm_tool("llvm-profdata"), "merge", "--write-prev-version", indexed_path, "-o", previous_version_path)
    for path in indexed_path, text_path, previous_version_path:
        assert read_weights_and_traces(path) == ([1] * 30, read_sqlite_traces())


def test_text_format_ignores_byte_order_mark_crlf_and_whitespace(profile_path):
    text_path = profile_path.with_suffix(".proftext")
    text_path.write_bytes(("\ufeff\n" + text_path.read_text().replace(",", " , ")).replace("\n", " \r\n\r\n").encode())
    assert read_weights_and_traces(text_path) == ([7, 2], TRACES)


def test_empty_trace_is_preserved(tmp_path):
    (text_path := tmp_path / "text").write_text(":temporal_prof_traces\n2\n2\n# Weight:\n3\n\n# Weight:\n4\nmain,\n")
    assert read_weights_and_traces(text_path) == ([3, 4], [[], ["main"]])


def test_function_without_a_record_is_named_by_its_hash(tmp_path):
    (tmp_path / "text").write_text(":ir\n:temporal_prof_traces\n1\n1\n1\nmain,lost\n\nmain\n1\n1\n1\n")
    run(get_llvm_tool("llvm-profdata"), "merge", tmp_path / "text", "-o", tmp_path / "indexed")
    assert read_weights_and_traces(tmp_path / "indexed") == ([1], [["main", "<unnamed 0x3daf8e2eeb449a1c>"]])


@pytest.mark.parametrize(
    ("mutate_bytes", "expected_message"),
    [
        (lambda contents: b"", "the profile is empty"),
        (lambda contents: b"\x81rforpl\xff" + contents[8:], "raw profile; merge it first: llvm-profdata merge"),
        (lambda contents: b"\x7fELF" + contents[4:], "not an indexed profile"),
        (lambda contents: contents[:8] + b"\x63" + contents[9:], "unknown indexed profile version 99"),
        (lambda contents: contents[:15] + b"\x01" + contents[16:], "no temporal traces"),
        (lambda contents: contents[:-20], "truncated or corrupt: a trace"),
        (lambda contents: b":ir\nmain\n1\n1\n1\n", "no temporal traces"),
        (lambda contents: b":temporal_prof_traces\n0\n0\n", "no temporal traces"),
        (lambda contents: b":temporal_prof_traces\n2\n2\n1\nmain\n", "ends before the weight of trace 2 of 2"),
        (lambda contents: b":temporal_prof_traces\n1\n1\nmain,work\n", "line 4: expected the weight of trace 1"),
    ],
)
def test_invalid_profile_error_states_the_cause(profile_path, mutate_bytes, expected_message):
    profile_path.write_bytes(mutate_bytes(profile_path.read_bytes()))
    with pytest.raises(ProbelinkError, match=f"app.profdata: .*{expected_message}"):
        read_profile(profile_path)


@pytest.mark.parametrize("suffix", [".profdata", ".proftext"])
def test_corrupt_profile_parses_or_raises_an_error_with_its_path(profile_path, suffix):
    contents, error_count = profile_path.with_suffix(suffix).read_bytes(), 0
    for seed in range(FUZZ_RUNS):
        (path := profile_path.with_name("corrupt")).write_bytes(corrupt_bytes(contents, seed))
        try:
            assert read_profile(path).names
        except ProbelinkError as error:
            assert str(error).startswith(str(path))
            error_count += 1
    assert 0 < error_count < FUZZ_RUNS
