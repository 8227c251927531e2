import os
import random
import re

import pytest

from probelink.dtrace.header import write_header
from probelink.dtrace.listing import list_probes
from probelink.dtrace.provider_file import ProviderFileParser
from probelink.dtrace.sections import plan_sections
from probelink.errors import ProbelinkError
from probelink.formats.binary import open_binary
from probelink.formats.dof import read_dof
from testkit.debian import fetch_debian_source_file
from testkit.fuzzing import FUZZ_RUNS
from testkit.packages import fetch_macos_headers
from testkit.project import Project
from testkit.tools import get_llvm_tool, run_probelink
from tests.formats.test_dof import XCODE_BLOBS

STRICT_FLAGS = ["-Wall", "-Wextra", "-Werror", "-O2"]
CLANG_OPTION = f"-xcpppath={get_llvm_tool('clang')}"
APP_SOURCE = """\
#!/usr/sbin/dtrace -s
/* A comment, with a provider { in it. */
typedef struct request { int id; } request_t, *request_ref;  // another
#pragma D option quiet
provider app {
    probe request__start(request_t *r, const char *path, uint64_t) : (info_t *r, string path);
    probe idle(void);
};
#pragma D attributes Evolving/stable/ISA provider app name
"""


def generate_header(directory, source):
    (directory / "app.d").write_text(source)
    write_header([directory / "app.d"], directory / "app.h")
    return (directory / "app.h").read_text()


def read_dtrace_symbols(path):
    return {symbol.name for symbol in open_binary(path).symbols if symbol.name.startswith("___dtrace_")}


def compile_all_probes(directory, header_text, prelude=""):
    """Compile a function that uses both macros of each probe in `header_text`, and return the path of the object."""
    macros = dict(re.findall(r"#define (\w+)\((.*)\) do \{ \}", header_text))
    statements = "".join(
        f"if ({macro}_ENABLED()) {macro}({re.sub('arg[0-9]+', '0', parameters)});\n"
        for macro, parameters in macros.items()
    )
    source = f"{prelude}\n{header_text}\nvoid fire(void) {{\n{statements}}}"
    return Project(directory).compile("fire.c", source, *STRICT_FLAGS)


@pytest.mark.parametrize("language", ["c", "cpp"])
def test_macros_reference_all_four_symbol_kinds(tmp_path, language):
    generate_header(tmp_path, APP_SOURCE)
    source = """
        typedef struct request request_t;
        #include "app.h"
        #include "app.h"
        void start(request_t *r) { APP_REQUEST_START(r, "/", 1); }
        int idle(void) { return APP_IDLE_ENABLED(); }
    """
    project = Project(tmp_path)
    object_path = project.compile(f"a.{language}", source, *STRICT_FLAGS)
    assert read_dtrace_symbols(object_path) == {
        "___dtrace_probe$app$request__start$v1$726571756573745f74202a$63686172202a$75696e7436345f74",
        "___dtrace_isenabled$app$idle$v1",
        "___dtrace_stability$app$v1$1_1_0_1_1_0_1_1_0_5_6_4_1_1_0",
        "___dtrace_typedefs$app$v2$726571756573745f74",
    }
    # Both macros are in tail position, but each must compile to a `bl` instead of a tail call.
    (listing,) = list_probes(object_path)
    assert [site.instruction for probe in listing.probes for site in probe.sites] == ["00000094"] * 2
    assert not read_dtrace_symbols(project.compile(f"b.{language}", source, "-DDTRACE_PROBES_DISABLED"))


@pytest.mark.quick
def test_macro_and_symbol_names_match_apple_dtrace(tmp_path):
    """The expected names come from the source of RegexKitLite, which embeds a header from Apple's `dtrace -h`."""
    source = """
        provider RegexKitLite {
         probe compiledRegexCache(unsigned long, const char *, unsigned int, int, int, int, const char *, double *);
        };
        #pragma D attributes Unstable/Unstable/Common provider RegexKitLite provider
        #pragma D attributes Private/Private/Common   provider RegexKitLite module
        #pragma D attributes Private/Private/Common   provider RegexKitLite function
        #pragma D attributes Unstable/Unstable/Common provider RegexKitLite name
        #pragma D attributes Unstable/Unstable/Common provider RegexKitLite args
    """
    header_text = generate_header(tmp_path, source)
    for expected in (
        '#define REGEXKITLITE_STABILITY "___dtrace_stability$RegexKitLite$v1$4_4_5_1_1_5_1_1_5_4_4_5_4_4_5"',
        "#define REGEXKITLITE_COMPILEDREGEXCACHE(arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7)",
        "#define REGEXKITLITE_COMPILEDREGEXCACHE_ENABLED()",
        "extern int __dtrace_isenabled$RegexKitLite$compiledRegexCache$v1(void);",
        "extern void __dtrace_probe$RegexKitLite$compiledRegexCache$v1$756e7369676e6564206c6f6e67$63686172202a"
        "$756e7369676e656420696e74$696e74$696e74$696e74$63686172202a$646f75626c65202a(unsigned long, const char *,",
    ):
        assert expected in header_text


@pytest.mark.quick
def test_symbols_use_dtrace_type_names(tmp_path):
    typedefs = "typedef void opaque; typedef long wide; typedef int (*callback)(int a); enum color { RED };"
    expected_types = {
        "long unsigned int n": "unsigned long",
        "short int": "short",
        "unsigned": "unsigned",
        "long double": "long double",
        "char const * const * argv": "char **",
        "volatile void *restrict": "void *",
        "struct thing *": "struct thing *",
        "char name[16]": "char [16]",
        "void (*handler)(int, char *)": "int (*)()",
        "opaque *": "void *",
        "wide *": "wide *",
        "callback": "callback",
        "enum color": "enum color",
        "uint_t": "uint_t",
        "off_t": "off_t",
        "string": "char *",
    }
    header_text = generate_header(tmp_path, f"{typedefs} provider app {{ probe all({', '.join(expected_types)}); }};")
    object_path = compile_all_probes(tmp_path, header_text, typedefs)
    assert list_probes(object_path)[0].probes[0].arguments == list(expected_types.values())
    typedefs_symbol = f"___dtrace_typedefs$app$v2${b'callback'.hex()}${b'off_t'.hex()}${b'wide'.hex()}"
    assert typedefs_symbol in read_dtrace_symbols(object_path)


@pytest.mark.parametrize(
    ("package", "member_path", "flags", "substitution", "expected_macro"),
    [
        ("python3.11", "Include/pydtrace.d", [], ("PYTHON_", "PyDTrace_"), "PyDTrace_FUNCTION_ENTRY(arg0, arg1, arg2)"),
        (
            "postgresql-15",
            "src/backend/utils/probes.d",
            ["-C"],
            ("POSTGRESQL_", "TRACE_POSTGRESQL_"),
            "TRACE_POSTGRESQL_SORT_DONE(arg0, arg1)",
        ),
    ],
    ids=["cpython", "postgresql"],
)
def test_third_party_provider_files_compile(tmp_path, package, member_path, flags, substitution, expected_macro):
    source_path = fetch_debian_source_file(package, member_path)
    header_path = tmp_path / "probes.h.tmp"
    run_probelink("dtrace", *flags, "-o", header_path, "-h", "-s", source_path)
    # Both builds rename the macros with sed. CPython's build replaces only the first occurrence on each line.
    header_text = "\n".join(line.replace(*substitution, 1) for line in header_path.read_text().splitlines())
    assert f"#define {expected_macro}" in header_text
    (listing,) = list_probes(compile_all_probes(tmp_path, header_text))
    declared_names = re.findall(r"^\s*probe (\w+)", source_path.read_text(), re.MULTILINE)
    assert sorted(probe.name.replace("-", "__") for probe in listing.probes) == sorted(declared_names)


def test_node_provider_file_produces_the_same_provider_as_xcode(tmp_path):
    source_path = fetch_debian_source_file("nodejs", "src/node_provider.d")
    run_probelink("dtrace", "-h", "-xnolibs", "-s", source_path, cwd=tmp_path)
    struct_tags = ("connection", "http_server_request", "http_client_request")
    prelude = "".join(f"typedef struct {tag} node_dtrace_{tag}_t;" for tag in struct_tags)
    symbols = read_dtrace_symbols(compile_all_probes(tmp_path, (tmp_path / "node_provider.h").read_text(), prelude))
    sites = [(symbol, "_fire", "fire.o") for symbol in symbols if symbol.startswith("___dtrace_probe")]
    metadata = [(symbol, "fire.o") for symbol in symbols if "probe" not in symbol]
    (section,) = plan_sections(sites, metadata, 8, pytest.fail)
    (expected,) = read_dof(memoryview(XCODE_BLOBS["x86_64"]))
    assert section.provider.attributes == expected.attributes
    actual_signatures = [(probe.name, probe.arguments) for probe in section.provider.probes]
    assert actual_signatures == [(probe.name, probe.arguments) for probe in expected.probes]


@pytest.mark.parametrize("program_option", [CLANG_OPTION, "-xcpppath=cpp"], ids=["clang", "cpp"])
def test_preprocessor_receives_flags_and_preserves_locations(tmp_path, program_option):
    source_directory = tmp_path / 'a "dïrectory"'
    (source_directory / "include").mkdir(parents=True)
    (source_directory / "include/wide.h").write_text("typedef long wide_t;\n")
    (source_directory / "sibling.h").write_text("#define NAME tick\n")
    source = """#!/usr/sbin/dtrace -Cs
        #include <wide.h>
        #include "sibling.h"
        #if defined __APPLE__ && !defined REMOVED
        provider app { probe NAME(wide_t, TYPE); };
        #endif
    """
    (source_directory / "app.d").write_text(source)
    flags = [
        program_option,
        "-C",
        "-I",
        source_directory / "include",
        "-DREMOVED",
        "-UREMOVED",
        source_directory / "app.d",
    ]
    run_probelink("dtrace", "header", *flags, "-DTYPE=short", cwd=tmp_path)
    assert "$tick$v1$776964655f74$73686f7274(wide_t, short);" in (tmp_path / "app.h").read_text()
    result = run_probelink("dtrace", "header", *flags, cwd=tmp_path, check=False)
    assert f"{source_directory}/app.d:5:43: unknown type TYPE" in result.stderr


def test_arch_option_selects_the_target_and_system_headers_are_parsed(tmp_path):
    includes = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "signal", "pthread", "sys/socket"))
    provider_source = "#ifdef __x86_64__\nprovider app { probe tick(FILE *, pthread_t, sig_t, div_t); };\n#endif"
    (tmp_path / "app.d").write_text(includes + provider_source)
    flags = ["-h", "-C", CLANG_OPTION, f"-I{fetch_macos_headers()}", "-s", "app.d"]
    run_probelink("dtrace", *flags, "-arch", "x86_64", cwd=tmp_path)
    assert "(const FILE *, pthread_t, sig_t, div_t);" in (tmp_path / "app.h").read_text()
    assert "no provider" in run_probelink("dtrace", *flags, "-arch", "arm64", cwd=tmp_path, check=False).stderr


@pytest.mark.quick
def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    assert generate_header(tmp_path, "\ufeff" + APP_SOURCE.replace("\n", " \r\n\r\n")) == generate_header(
        tmp_path, APP_SOURCE
    )


@pytest.mark.quick
def test_no_break_spaces_are_whitespace(tmp_path):
    assert generate_header(tmp_path, APP_SOURCE.replace(" ", "\xa0")) == generate_header(tmp_path, APP_SOURCE)


@pytest.mark.quick
def test_input_and_output_can_be_pipes():
    result = run_probelink("dtrace", "-h", "-s", "/dev/stdin", "-o", "/dev/stdout", input=APP_SOURCE)
    assert "#define APP_IDLE()" in result.stdout


@pytest.mark.quick
@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("provider app {\n  probe a(itn);\n};", "2:11: unknown type itn"),
        ("provider app {\n  probe a(int)\n};", "3:1: expected ';', found '}'"),
        ("provider app {\n  probe a(int;\n};", "2:10: '(' has no matching closing bracket"),
        ("provider app { probe a(int,); };", "1:28: expected a type, found ')'"),
        ("provider app { probe a(int, ...); };", "1:29: expected a type, found '...'"),
        ("provider app { probe a(int, void); };", "1:29: a parameter cannot have type void"),
        ("provider app { probe a(long char); };", "1:24: long char is not a valid type"),
        ("provider app { probe a-b(); };", "1:23: expected '(', found '-'"),
        ("provider app { probe a(int x) : (int y); };", "1:33: translated argument y matches no argument"),
        (
            "provider app { probe a(); probe a(int); };",
            "1:33: probe a was declared with different argument types at line 1",
        ),
        ("provider app { probe a_b(); probe a__b(); };", "1:35: a__b and a_b (line 1) would both define APP_A_B"),
        ("provider app2 { probe a(); };", "1:10: provider app2: the provider name ends in a digit"),
        (f"provider app {{ probe {'a' * 64}(); }};", "1:22: the name of probe"),
        ("provder app { probe a(); };", "1:1: expected a provider, a typedef or another declaration"),
        ("typedef int t\nprovider app { probe a(); };", "2:1: expected ';', found 'provider'"),
        ("/* a\n b */ /* c", "2:7: unterminated comment"),
        ("\n #define X", "2:2: #define requires the C preprocessor: pass -C"),
        ("#pragma D attributes Firm/Stable/Common provider app name", "1:22: expected a stability level"),
        ("#pragma D attributes Stable/Stable/Common provider app name", "1:52: provider app is not declared"),
        ("provider app {};\n#pragma D attributes Stable provider app", "2:41: expected a provider component"),
        ("(" * 1000, "1:100: bracket nesting depth reaches the limit of 100"),
        ("", " no provider is declared"),
    ],
)
def test_errors_report_the_source_location_and_preserve_the_previous_header(tmp_path, source, expected_message):
    previous_header = generate_header(tmp_path, APP_SOURCE)
    with pytest.raises(ProbelinkError) as exception_info:
        generate_header(tmp_path, source)
    assert str(exception_info.value).startswith(f"{tmp_path}/app.d:{expected_message}")
    assert (tmp_path / "app.h").read_text() == previous_header


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["-G", "-s", "app.d", "-o", "app.o"], "the linker writes the DOF"),
        (["-s", "app.d"], "-h is required"),
        (["header", "app.d", "-o", "app.d"], "would be overwritten"),
        (["header", "app.d", "-xbufsize=4m"], "-x bufsize is not supported"),
        (["header", "app.d", "-C", "-xcpppath=./absent"], "cannot run ./absent"),
        (["header", "app.d", "-C", "-D", "app=@", "-D1"], "the C preprocessor failed"),
        (["header", "absent.d"], "absent.d: No such file"),
    ],
)
def test_invalid_command_lines_fail_without_creating_files(tmp_path, arguments, expected_message):
    (tmp_path / "app.d").write_text(APP_SOURCE)
    result = run_probelink("dtrace", *arguments, cwd=tmp_path, check=False)
    assert result.returncode and expected_message in result.stderr and "Traceback" not in result.stderr
    assert os.listdir(tmp_path) == ["app.d"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "exit_status", "expected_start"),
    [
        (["-h"], 0, "usage: probelink dtrace COMMAND"),
        (["--help"], 0, "usage: probelink dtrace COMMAND"),
        (["header", "-h"], 0, "usage: probelink dtrace header"),
        ([], 2, "usage: probelink dtrace COMMAND"),
        (["heder"], 2, "probelink: error: unknown command 'heder'\nusage: probelink dtrace COMMAND"),
    ],
)
def test_usage_is_printed_for_help_and_unknown_commands(arguments, exit_status, expected_start):
    result = run_probelink("dtrace", *arguments, check=False)
    assert result.returncode == exit_status
    assert (result.stderr if exit_status else result.stdout).startswith(expected_start)


@pytest.mark.quick
def test_corrupt_provider_files_raise_only_errors_with_a_source_location():
    rng, error_count = random.Random(2), 0
    tokens = re.findall(r"\w+|\W", APP_SOURCE)
    edge_cases = ["\n#line ", '"\\x"', "[", "]", "9" * 5000, "é", "²", "٣", "\\\n", "__attribute__", "\n# 1 "]
    for _ in range(FUZZ_RUNS):
        mutated_tokens = tokens.copy()
        for _ in range(rng.randint(1, 4)):
            index = rng.randrange(len(mutated_tokens))
            mutated_tokens[index : index + rng.randrange(3)] = rng.choices(tokens + edge_cases, k=rng.randrange(3))
        try:
            ProviderFileParser().parse_file("".join(mutated_tokens), "app.d")
        except ProbelinkError as error:
            assert re.match(r".*:\d+:\d+: ", str(error))
            error_count += 1
    assert error_count
