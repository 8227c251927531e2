"""Tests that the probe tables and the ordering of an arm64e image are linked and read like those of arm64."""

import re

from testkit.ordering import write_profile
from testkit.tools import run_probelink
from tests.arm64e_programs import find_symbol_offset
from tests.linker.arm64e_support import create_project
from tests.linker.llvm_tools import read_symbol_addresses
from tests.linker.test_dtrace import REQUESTS_SOURCE, create_project_with_header, create_traps, get_probe_arguments
from tests.pseudo.test_linking import compile_with_probes, list_probes_by_symbol

SOURCE = """
    int puts(const char *);
    __attribute__((noinline)) int unused(void) { return puts("unused"); }
    __attribute__((noinline)) int greet(const char *text) { return puts(text) < 0; }
    int (*volatile callback)(const char *) = greet;
    int main(void) { return callback("hello") + 1; }
"""


def test_dtrace_probes_are_listed_and_fire(tmp_path):
    project = create_project_with_header(tmp_path, "arm64e")
    image = project.link(project.compile("main.c", REQUESTS_SOURCE, "-O2"))
    listing = run_probelink("dtrace", "list", image).stdout
    assert "request-start" in listing and "serve" in listing
    result = project.run(image, traps=create_traps(project, image, string_arguments=(0,)))
    assert (result.stdout, get_probe_arguments(result, 2)) == ("enabled\nenabled\nserved\n", [("/a", 1), ("/b", 2)])


def test_xray_map_lists_the_live_functions_in_an_ordered_image(tmp_path):
    project = create_project(tmp_path)
    main_object = project.compile("main.c", SOURCE, "-O1", "-fxray-instrument", "-fxray-instruction-threshold=1")
    order_file = project.write_file("order", "x86_64:_greet\narm64e:_main")
    image = project.link(main_object, "-dead_strip", "-order_file", order_file)
    assert find_symbol_offset(image, "_main") < find_symbol_offset(image, "_greet")
    addresses = read_symbol_addresses(image)
    functions = re.findall(r"function: (\w+)", run_probelink("xray", "extract", image).stdout)
    assert {int(address, 16) for address in functions} == {addresses["_main"], addresses["_greet"]}
    assert project.run(image, check=False).stdout == "hello\n"


def test_order_file_from_a_profile_orders_the_next_link(tmp_path):
    project = create_project(tmp_path)
    main_object = project.compile("main.c", SOURCE, "-O1")
    write_profile(tmp_path / "app.profdata", [["main", "greet"]])
    run_probelink("order", "--profile", "app.profdata", project.link(main_object), "-o", "order", cwd=tmp_path)
    addresses = read_symbol_addresses(project.link(main_object, "-order_file", "order"))
    assert max(addresses["_main"], addresses["_greet"]) < addresses["_unused"]


def test_pseudo_probes_have_the_addresses_of_the_live_functions(tmp_path):
    project = create_project(tmp_path)
    image = project.link(compile_with_probes(project, "main", "volatile int sink;" + SOURCE), "-dead_strip")
    assert run_probelink("pseudo", "check", image).returncode == 0
    probes_by_symbol = dict(list_probes_by_symbol(image.output_path))
    assert probes_by_symbol["_main"] and probes_by_symbol["_greet"] and "_unused" not in probes_by_symbol
