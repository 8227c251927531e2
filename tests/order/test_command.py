import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

from testkit import workloads
from testkit.ordering import compute_page_fault_area, list_symbols, read_sqlite_traces, split_into_folds, write_profile
from testkit.project import Project
from testkit.tools import SOURCE_DIRECTORY, get_llvm_tool, run, run_probelink

APP_SOURCE = """
    int draw(double scale) { return scale * 3; }
    int open(int) { return 4; }
    extern "C" {
    int unused() { return 5; }
    int clone() asm("_parse.specialized.1");
    int clone() { return 6; }
    static int helper() { return 7; }
    int main() { return helper(); }
    }
"""
LIBRARY_SOURCE = "int kit_stop(void) { return 1; } int kit_start(void) { return 2; }"
CALL_CHAIN_SOURCE = """
    int b() { return 0; }
    int c() { return 1; }
    static int a() { return b(); }
    int main() { return a(); }
"""
TRACE = ["main", "app.cpp;_ZL6helperv", "kit_start", "_Z4drawi", "parse", "_Z4openi", "_Z4openl", "<b>gone</b>"]
ARM64_PAGE_SIZE = 16384


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("mein Ärger"))
    project.link(project.compile("app.cpp", APP_SOURCE), linker="lld", output_path="app")
    project.link("-dylib", project.compile("kit.c", LIBRARY_SOURCE), linker="lld", output_path="Kit")
    write_profile(project.directory / "app.profdata", [TRACE, ["main", "parse"]])
    return project


def run_order(project, *arguments, **options):
    return run_probelink("order", "--profile", "app.profdata", *arguments, cwd=project.directory, **options)


@pytest.mark.parametrize("linker", ["lld", "ld64"])
def test_macho_linkers_accept_the_order_file(project, linker):
    run_order(project, "app", "-o", "app.order")
    image = project.link("app.o", "-order_file", "app.order", linker=linker)
    assert list_symbols(image)[:3] == ["_main", "__ZL6helperv", "__Z4openi"]


def test_ld_lld_accepts_the_order_file_from_a_recorded_elf_profile(tmp_path):
    (tmp_path / "a.c").write_text(CALL_CHAIN_SOURCE)
    clang = [get_llvm_tool("clang"), "-fuse-ld=lld", "-ffunction-sections", "a.c", "-o"]
    run(*clang, "traced", "-fprofile-generate", "-mllvm", "-pgo-temporal-instrumentation", cwd=tmp_path)
    run("./traced", cwd=tmp_path, env={"LLVM_PROFILE_FILE": "a.profraw"})
    run(*clang, "plain", cwd=tmp_path)
    result = run_probelink("order", "--profile", "a.profraw", "plain", cwd=tmp_path, check=False)
    assert result.returncode == 1 and "a.profraw: this is a raw profile; merge it first" in result.stderr
    run(get_llvm_tool("llvm-profdata"), "merge", "a.profraw", "-o", "a.profdata", cwd=tmp_path)
    run_probelink("order", "--profile", "a.profdata", "plain", "-o", "a.order", cwd=tmp_path)
    run(*clang, "ordered", "-Wl,--symbol-ordering-file=a.order,--fatal-warnings", cwd=tmp_path)
    assert list_symbols(tmp_path / "ordered")[:3] == ["main", "a", "b"]


def test_xray_logs_are_accepted_as_profiles(tmp_path):
    (tmp_path / "a.c").write_text(CALL_CHAIN_SOURCE)
    clang = [get_llvm_tool("clang"), "-fxray-instruction-threshold=1", "a.c", "-o"]
    run(*clang, "plain", cwd=tmp_path)
    runtime_flags = shlex.split(run_probelink("xray", "flags", "--cc", get_llvm_tool("clang")).stdout)
    run(*clang, "probelink-traced", *runtime_flags, cwd=tmp_path)
    run_probelink("xray", "record", "-o", "app.xray", "--", "./probelink-traced", cwd=tmp_path)
    run(*clang, "llvm-traced", "-fxray-instrument", cwd=tmp_path)
    basic_mode_environment = {
        "XRAY_OPTIONS": "patch_premain=true xray_mode=xray-basic",
        "XRAY_BASIC_OPTIONS": "func_duration_threshold_us=0",
    }
    run("./llvm-traced", cwd=tmp_path, env=basic_mode_environment)
    [llvm_log] = tmp_path.glob("xray-log.*")
    for log_arguments in ["app.xray"], [llvm_log, "--instr_map=llvm-traced"], ["app.xray", "--profile=app.xray"]:
        report = run_probelink("order", "plain", "-o", "a.order", "--profile", *log_arguments, cwd=tmp_path).stdout
        assert (tmp_path / "a.order").read_text() == "main\na\nb\n"
    assert "6 / 6 resolved (3 / 3 unique)" in report
    (tmp_path / "partial").write_bytes(llvm_log.read_bytes()[:-5])
    result = run_probelink("order", "plain", "--profile=partial", "--instr_map=llvm-traced", cwd=tmp_path)
    assert result.stderr.startswith("probelink: warning: partial: ") and "truncated" in result.stderr


def test_json_report_lists_each_order_file_and_the_reason_for_each_unresolved_name(project):
    report = json.loads(run_order(project, "app", "Kit", "-o", "both.order", "--json").stdout)
    assert (project.directory / "both.Kit.order").read_text() == "_kit_start\n"
    assert [image["order_file"] for image in report["images"]] == ["both.app.order", "both.Kit.order"]
    assert report["images"][0]["elsewhere"] == {"kit_start": ["Kit"]}
    assert [report[key] for key in ("resolved_references", "references", "resolved_names", "names")] == [5, 10, 4, 8]
    assert [(entry["name"], entry["reason"], entry["candidates"]) for entry in report["unresolved"]] == [
        ("parse", "suffix", [{"image": "app", "symbol": "_parse.specialized.1"}]),
        ("_Z4drawi", "signature", [{"image": "app", "symbol": "__Z4drawd"}]),
        ("_Z4openl", "gone", []),  # open(int) is not a candidate, because the profile also lists it
        ("<b>gone</b>", "gone", []),
    ]


def test_json_report_has_exactly_the_documented_keys(project):
    def list_distinct_keys(objects):
        return {tuple(json_object) for json_object in objects}

    report = json.loads(run_order(project, "app", "Kit", "--json").stdout)
    images, unresolved = report["images"], report["unresolved"]
    coverage_keys = ("references", "resolved_references", "names", "resolved_names", "resolved_percent")
    ordering_keys = ("functions", "ordered_functions", "ordered_bytes", "page_size", "before", "after")
    assert tuple(report) == ("traces", *coverage_keys, "images", "unresolved")
    assert list_distinct_keys(images) == {("path", "order_file", *coverage_keys, *ordering_keys, "elsewhere")}
    assert list_distinct_keys(image[key] for image in images for key in ("before", "after")) == {("area", "pages")}
    assert list_distinct_keys(unresolved) == {("name", "references", "reason", "candidates", "demangled")}
    candidates = [candidate for entry in unresolved for candidate in entry["candidates"]]
    assert list_distinct_keys(candidates) == {("image", "symbol")}


def test_text_report_shows_coverage_and_unresolved_names(project, tmp_path):
    report = run_order(project, "app", "Kit", "-o", tmp_path).stdout
    assert "Function references: 5 / 10 resolved (4 / 8 unique), 50%" in report
    assert "In another image (1):\n    kit_start: Kit\n" in report
    assert "Signature changed (1):\n  draw(int) -> draw(double) in app\n" in report
    assert sorted(os.listdir(tmp_path)) == ["Kit.order", "app.order"]


def test_local_function_missing_from_a_stripped_image_is_reported_as_stripped(project):
    project.link("app.o", "-x", linker="lld", output_path="stripped")
    assert "probably stripped (1):\n  helper() (app.cpp)" in run_order(project, "stripped").stdout


def test_coverage_below_min_resolved_fails_and_preserves_the_order_file(project, tmp_path):
    (order_file := tmp_path / "app.order").write_text("previous")
    result = run_order(project, "app", "-o", order_file, "--min-resolved", "41", check=False)
    assert (result.returncode, order_file.read_text()) == (1, "previous")
    assert "40% of the function references resolve" in result.stderr and "kit_start" in result.stdout
    run_order(project, "app", "-o", order_file, "--min-resolved", "40")
    assert order_file.read_text().startswith("_main\n")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["app.o"], "app.o: expected a linked executable or library, found an object file"),
        (["app.cpp"], "app.cpp: not an ELF or Mach-O file"),
        (["absent"], "absent: No such file"),
        (["app", "-o", "app"], "app: the output file is also an input"),
        (["app", "-o", "absent/app.order"], "cannot write absent/app.order"),
        (["app", "--arch", "x86_64"], "app: the file contains arm64, not the requested architecture x86_64"),
    ],
)
def test_invalid_arguments_are_rejected(project, arguments, expected_message):
    result = run_order(project, *arguments, check=False)
    assert result.returncode == 1 and result.stderr.startswith(f"probelink: error: {expected_message}")


def test_html_report_is_self_contained_and_escapes_names(project):
    run_order(project, "app", "Kit", "--html", "app.html")
    page = (project.directory / "app.html").read_text()
    assert "&lt;b&gt;gone&lt;/b&gt;" in page and "draw(double) in app" in page
    assert page.count('<polyline class="mean') == page.count('<div class="map"') == 4
    assert not re.search(r"<script|<link|src=|url\(", page)


def test_progress_is_shown_only_on_a_terminal(project):
    assert run_order(project, "app").stderr == ""
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "probelink", "order", "--profile", "app.profdata", "app"]
    environment = {"PYTHONPATH": str(SOURCE_DIRECTORY), "TERM": "xterm"}
    subprocess.run(
        command, cwd=project.directory, env=environment, stderr=slave_fd, stdout=subprocess.DEVNULL, check=True
    )
    os.close(slave_fd)
    with open(master_fd, "rb", buffering=0) as terminal:
        assert b"Ordering app" in terminal.read(1 << 16)


def test_sqlite_order_has_a_smaller_area_than_lld_on_held_out_traces(tmp_path):
    image, order_file = tmp_path / "out", tmp_path / "order"
    workload_directory = workloads.build_workload("sqlite-ordering")

    def link_with_lld(*flags):
        run(get_llvm_tool("ld64.lld"), "@link.rsp", *flags, "-o", image, cwd=workload_directory)

    def measure_area(traces):
        return compute_page_fault_area(image, traces, ARM64_PAGE_SIZE)

    probelink_area = lld_area = 0
    for training_traces, held_out_traces in split_into_folds(read_sqlite_traces()):
        profile = write_profile(tmp_path / "fold.profdata", training_traces)
        link_with_lld(f"--irpgo-profile={profile}", "--bp-startup-sort=function")
        lld_area += measure_area(held_out_traces)
        link_with_lld()
        report = json.loads(run_probelink("order", "--profile", profile, image, "-o", order_file, "--json").stdout)
        assert report["images"][0]["before"]["area"] == measure_area(training_traces)
        link_with_lld("-order_file", order_file)
        probelink_area += measure_area(held_out_traces)
        assert report["images"][0]["after"]["area"] == measure_area(training_traces)
    assert probelink_area <= 0.96 * lld_area
