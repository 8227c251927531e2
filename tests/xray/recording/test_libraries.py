"""Tests the recording of shared libraries, child processes, and programs that are linked with various options."""

import shutil
import sys

import pytest

from tests.xray.recording.targets import (
    LIBC_TARGETS,
    X86_64,
    build_program,
    parametrize_targets,
    record_trace,
    run_program,
)

LIBRARY_TEMPLATE = """
#include "common.h"
static volatile int sink;
NOINLINE void increment_NAME(void) { sink++; }
__attribute__((constructor)) void initialize_NAME(void) { sink++; }
void run_NAME(void (*callback)(void)) { increment_NAME(); if (callback) callback(); PREVENT_TAIL_CALL(); }
"""
HOST_SOURCE = """
#include "common.h"
#include <dlfcn.h>
#include <xray/xray_interface.h>
void run_dependency(void (*)(void));
static int object_id_mask;
NOINLINE void callback(void) { PREVENT_TAIL_CALL(); }
UNTRACED static void record_object_id(int32_t packed_id, enum XRayEntryType kind) {
  object_id_mask |= 1 << __xray_unpack_object_id(packed_id);
}
int main(int argc, char **argv) {
  __xray_set_handler(record_object_id);
  CHECK(__xray_patch() == SUCCESS);
  run_dependency(callback);
  for (int iteration = 0; iteration < 2; iteration++) {
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(library && __xray_patch() == SUCCESS);
    void (*run_plugin)(void (*)(void)) = dlsym(library, "run_plugin");
    CHECK(__xray_num_objects() == 3 && __xray_function_address(__xray_pack_id(3, 2)) == (uintptr_t)run_plugin);
    run_plugin(callback);
    dlclose(library);
    CHECK(!__xray_max_function_id_in_object(2));
  }
  CHECK(object_id_mask == 7);
  return 0;
}
"""


def build_library(target, name):
    source = ("library.c", LIBRARY_TEMPLATE.replace("NAME", name))
    return build_program(target, source, flags=["-shared", "-fPIC"], output_name=f"lib{name}.so")


def build_host(target):
    """Build a program that links libdependency.so, and loads the library argv[1] with dlopen."""
    return build_program(target, ("host.c", HOST_SOURCE), flags=[build_library(target, "dependency")])


@parametrize_targets(LIBC_TARGETS)
def test_linked_and_dlopened_libraries_are_recorded(tmp_path, target):
    shutil.copy(build_library(target, "plugin"), tmp_path / "plug in é.so")
    trace = record_trace(tmp_path, target, build_host(target), "./plug in é.so")
    assert trace.path_counts == {
        "initialize_dependency": 1,
        "main": 1,
        "main run_dependency": 1,
        "main run_dependency increment_dependency": 1,
        "main run_dependency callback": 1,
        "main initialize_plugin": 2,
        "main run_plugin": 2,
        "main run_plugin increment_plugin": 2,
        "main run_plugin callback": 2,
    }
    expected_paths = [build_library(target, "dependency"), build_host(target), tmp_path / "plug in é.so"]
    assert [binary.path for binary in trace.binaries] == [str(path.resolve()) for path in expected_paths]


def test_xray_interface_patches_libraries_without_a_log():
    run_program(X86_64, build_host(X86_64), build_library(X86_64, "plugin"))


def test_globs_apply_to_a_dlopened_library(tmp_path):
    plugin, options = build_library(X86_64, "plugin"), ["-f", "increment_*", "-f", "main"]
    trace = record_trace(tmp_path, X86_64, build_host(X86_64), plugin, record_options=options)
    assert trace.path_counts == {"main": 1, "main increment_dependency": 1, "main increment_plugin": 2}


def test_libraries_are_recorded_in_an_uninstrumented_program(tmp_path):
    script = """
import _ctypes, ctypes, sys, threading
dependency, plugin = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(sys.argv[2])
def call_and_unload_libraries():
    dependency.run_dependency(None)
    _ctypes.dlclose(dependency._handle)
    plugin.run_plugin(None)
threading.Thread(target=call_and_unload_libraries).start()
"""
    libraries = [build_library(X86_64, "dependency"), build_library(X86_64, "plugin")]
    trace = record_trace(tmp_path, X86_64, sys.executable, "-c", script, *libraries)
    assert trace.path_counts["run_dependency increment_dependency"] == 1
    assert trace.path_counts["run_plugin increment_plugin"] == 1


def test_reloading_a_library_leaks_no_file_descriptor(tmp_path):
    script = """
import _ctypes, ctypes, os, sys
for _ in range(20):
    library = ctypes.CDLL(sys.argv[1])
    library.run_plugin(None)
    _ctypes.dlclose(library._handle)
    print(len(os.listdir("/proc/self/fd")))
"""
    trace = record_trace(tmp_path, X86_64, sys.executable, "-c", script, build_library(X86_64, "plugin"))
    assert (len(set(trace.stdout.split())), len(trace.binaries), trace.entry_counts["run_plugin"]) == (1, 1, 20)


def test_child_processes_of_a_shell_script_share_the_log(tmp_path):
    script = '"$0" make_many_calls & "$0" make_many_calls & cd /; "$1" exit_with_live_threads; wait'
    programs = [build_program(X86_64, "stacks.c"), build_program(X86_64, "processes.c")]
    trace = record_trace(tmp_path, X86_64, "sh", "-c", script, *programs)
    assert (len(trace.binaries), trace.entry_counts["main"], trace.exit_counts["fib"]) == (2, 3, 2 * 57313 + 8 * 1973)


@pytest.mark.parametrize(
    "flags",
    [
        "-static",
        "-static-pie -fuse-ld=lld",
        "-no-pie -fno-pic",
        "-fuse-ld=lld -ffunction-sections -Wl,--gc-sections,--icf=all",
        "-fuse-ld=bfd -ffunction-sections -Wl,--gc-sections",
        "-fuse-ld=lld -flto=thin",
        "-fno-xray-function-index",
        "-fsanitize=address",
        "-fsanitize=undefined",
        "-fsanitize=memory",
        "-fsanitize=thread",
    ],
)
def test_recording_works_with_link_options_and_sanitizers(tmp_path, flags):
    trace = record_trace(tmp_path, X86_64, build_program(X86_64, "stacks.c", flags=flags.split()), "make_many_calls")
    assert trace.exit_counts["fib"] == 57313
    assert trace.path_counts["main make_many_calls fib fib"] == 2
