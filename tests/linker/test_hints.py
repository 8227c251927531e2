"""Tests the hint of each undefined symbol, and that an unrelated definition causes none."""

import random

import pytest

from testkit import tools
from testkit.fuzzing import corrupt_bytes
from testkit.project import Project
from tests.linker.dylib_inputs import write_stub
from tests.linker.error_messages import compile_definitions, compile_references, find_hints, list_errors

LOCAL_SUFFIX = "but as a local (static) symbol, which other files cannot refer to"


@pytest.mark.quick
def test_local_definitions(project):
    user = project.compile(
        "user.cpp",
        """int other(int), unnamed(int), from_c(int); extern const int limit; extern "C" int plain(), in_member();
        namespace app { int nested(long); }
        int main() { return other(1) + unnamed(1) + from_c(1) + limit + plain() + in_member() + app::nested(1); }""",
    )
    cxx_source = """static int other(int) { return 1; }
        namespace { int unnamed(int) { return 2; } }
        const int limit = 3;
        namespace app { static int nested(long) { return 4; } }
        const void *uses[] = {(void *)other, (void *)unnamed, &limit, (void *)app::nested};"""
    c_source = (
        "static int plain(void) { return 1; }\nstatic int from_c(int x) { return x; }\nvoid *c[] = {plain, from_c};"
    )
    member = project.compile("member.c", "__attribute__((used)) static int in_member(void) { return 1; }")
    objects = project.compile("cxx.cpp", cxx_source, "-g"), project.compile("c.c", c_source, "-g")
    assert find_hints(project, user, *objects, project.create_archive("liba.a", member)) == {
        "other(int)": f"cxx.cpp:1 (cxx.o) defines it, {LOCAL_SUFFIX}",
        "unnamed(int)": "cxx.cpp:2 (cxx.o) defines it, but in an anonymous namespace",
        "_limit": f"cxx.cpp:3 (cxx.o) defines it, {LOCAL_SUFFIX}",
        "app::nested(long)": f"cxx.cpp:4 (cxx.o) defines it, {LOCAL_SUFFIX}",
        "_plain": f"c.c:1 (c.o) defines it, {LOCAL_SUFFIX}",
        "from_c(int)": f"c.c:2 (c.o) defines _from_c, {LOCAL_SUFFIX}",
        "_in_member": f"liba.a(member.o) defines it, {LOCAL_SUFFIX}",
    }


@pytest.mark.parametrize("flags", [[], ["-flto"], ["-flto=thin"]], ids=["native", "full", "thin"])
def test_declarations_that_differ_from_their_definitions(project, flags):
    user = project.compile(
        "user.cpp",
        """struct Shape { int area() const; void move(int); Shape(int); bool operator==(int); };
        template <class T> struct List { void add(T *); };
        int draw(int), c_function(int), tagged(), callback(void (*)(int)), Paint(int), compote(char);
        namespace app { int helper(long); extern int state; }
        extern "C" int cxx_function(int);
        int main() {
            Shape shape(1); shape.move(shape == 1); List<int>().add(0);
            return shape.area() + draw(1) + c_function(1) + cxx_function(1) + tagged() + callback(0) + Paint(1)
                + compote(1) + app::helper(1) + app::state;
        }""",
        *flags,
    )
    definitions = project.compile(
        "other.cpp",
        """struct Shape { int area(); Shape(long); bool operator==(long); };
        int Shape::area() { return 1; } Shape::Shape(long) {} bool Shape::operator==(long) { return 1; }
        void move(int) {}
        template <class T> struct List { void add(const T *) {} }; template struct List<int>;
        int draw(long) { return 1; } extern "C" int c_function(int) { return 1; } int cxx_function(int) { return 1; }
        [[gnu::abi_tag("v2")]] int tagged() { return 1; } int callback(void (*)(long)) { return 1; }
        int paint(int) { return 1; } int compute(char) { return 1; }
        namespace v1::app { int helper(long) { return 1; } } namespace app { int state() { return 1; } }""",
        *flags,
    )
    expected_hints = {
        "Shape::Shape(int)": "Shape::Shape(long), which has other parameters",
        "Shape::operator==(int)": "Shape::operator==(long), which has other parameters",
        "Shape::move(int)": "move(int), which is in another namespace or class",
        "List<int>::add(int*)": "List<int>::add(int const*), which has other parameters",
        "Shape::area() const": "Shape::area(), which has other qualifiers",
        "draw(int)": "draw(long), which has other parameters",
        "c_function(int)": '_c_function with C linkage; to call that from C++, declare it extern "C"',
        "_cxx_function": 'cxx_function(int) with C++ linkage; to call that from C, declare it extern "C"',
        "tagged()": "tagged[abi:v2](), which has another ABI tag",
        "callback(void (*)(int))": "callback(void (*)(long)), which has other parameters",
        "Paint(int)": "paint(int), which has a similar name",
        "compote(char)": "compute(char), which has a similar name",
        "app::helper(long)": "v1::app::helper(long), which is in another namespace or class",
        "app::state": "app::state(), which is a function",
    }
    hints = find_hints(project, user, definitions)
    assert {name: hint.partition(" defines ")[2] for name, hint in hints.items()} == expected_hints
    assert hints["draw(int)"].startswith("other.o defines ")


def test_local_overload_is_a_hint_only_in_the_referring_object(project):
    local_source = "__attribute__((used)) static void draw(long) {}"
    user_source = "void draw(int); int main() { draw(1); }"
    assert find_hints(project, project.compile("both.cpp", local_source + user_source)) == {
        "draw(int)": "both.o defines draw(long), which has other parameters"
    }
    objects = project.compile("user.cpp", user_source), project.compile("other.cpp", local_source)
    assert find_hints(project, *objects) == {"draw(int)": None}


def test_symbols_that_the_compiler_generates(project):
    header = "struct Base { virtual void first(); virtual void second() {} }; struct Plain { virtual void key(); };"
    user = project.compile(
        "user.cpp",
        header
        + """struct Derived : Plain { void key() override; }; void Derived::key() {}
        template <class T> T twice(T);
        int main() { Base base; return twice(*new int); }""",
    )
    without_rtti = project.compile("plain.cpp", header + "void Plain::key() {}", "-fno-rtti")
    objc_source = "@interface Widget\n+ (int)count;\n@end\nint count(void) { return [Widget count]; }"
    hints = find_hints(project, user, without_rtti, project.compile("objc.m", objc_source))
    assert hints["vtable for Base"].startswith("it is emitted with the key function of Base, which is the first")
    assert hints["typeinfo for Plain"].startswith("the vtable of Plain is defined without its typeinfo")
    assert hints["_OBJC_CLASS_$_Widget"].startswith("no input has the @implementation of Widget")
    assert hints["_objc_msgSend"].endswith("add -lobjc")
    assert hints["int twice<int>(int)"].startswith("a template must be defined where it is used")
    runtime_names = "operator new(unsigned long)", "vtable for __cxxabiv1::__si_class_type_info"
    assert all(hints[name].endswith("link with clang++, or add -lc++") for name in runtime_names)
    hints = find_hints(project, user, write_stub(project, "c++", ["_unrelated"]))
    assert [hints[name] for name in runtime_names] == [None, None]
    assert "pass -dylib or -bundle" in find_hints(project, without_rtti)["_main"]


def test_definitions_that_a_library_does_not_export(project):
    source = """__attribute__((visibility("hidden"))) int concealed(void) { return 1; }
        static int internal(void) { return 2; } int unlisted(void) { return internal(); }"""
    dylib = project.link(
        "-dylib", project.compile("lib.c", source), "-unexported_symbol", "_unlisted", output_path="lib.dylib"
    )
    merged = project.link(
        "-r", project.compile("part.c", "int merged = 1;", "-fvisibility=hidden"), output_path="merged.o"
    )
    stub = write_stub(project, "moved", ["_withdrawn", "$ld$hide$os13.0$_withdrawn"])
    user = compile_references(project, "_concealed", "_internal", "_unlisted", "_merged", "_withdrawn")
    unexported_hint = (
        "lib.dylib defines it, but does not export it: it has hidden visibility, or an export list omits it"
    )
    assert find_hints(project, user, dylib, merged, stub) == {
        "_concealed": unexported_hint,
        "_unlisted": unexported_hint,
        "_internal": f"lib.dylib defines it, {LOCAL_SUFFIX}",
        "_merged": "merged.o defines it, but it is hidden, so a link with -r has made it local",
        "_withdrawn": "libmoved.tbd exports it, but a $ld$hide directive hides it for this deployment target",
    }


def test_archive_whose_index_is_out_of_date(project):
    members = compile_definitions(project, "first.s", "_added_later"), compile_definitions(project, "second.s", "_kept")
    archive = project.create_archive("liba.a", *members)
    archive.write_bytes(archive.read_bytes().replace(b"_added_later", b"_was_removed", 1))  # the index comes first
    assert find_hints(project, compile_references(project, "_added_later"), archive) == {
        "_added_later": "liba.a(first.o) defines it, but the archive's symbol index lacks that entry; "
        "run ranlib, or use -force_load"
    }
    assert find_hints(project, compile_references(project, "_was_removed"), archive) == {
        "_was_removed": "the archive's symbol index lists it for liba.a(first.o), which lacks it; run ranlib"
    }


def test_definitions_for_another_architecture(project):
    intel = Project(project.directory, "x86_64")
    slices = [
        project.create_archive("arm.a", compile_definitions(project, "arm.s", "_portable")),
        project.create_archive("intel.a", compile_definitions(intel, "intel.s", "_portable", "_in_slice")),
    ]
    tools.run(tools.get_llvm_tool("llvm-lipo"), "-create", *slices, "-output", project.directory / "fat.a")
    skipped = project.create_archive("skipped.a", compile_definitions(intel, "skipped.s", "_in_skipped"))
    stub = write_stub(project, "stub", ["_portable"])
    stub.write_text(stub.read_text().replace("...", "  - targets: [x86_64-macos]\n    symbols: [_in_stub]\n..."))
    inputs = (
        compile_references(project, "_in_slice", "_in_skipped", "_in_stub"),
        project.directory / "fat.a",
        skipped,
        stub,
    )
    expected_hints = {
        f"_in_{name}": f"{path} defines it for x86_64, but not for arm64"
        for name, path in (("slice", "fat.a"), ("skipped", "skipped.a"), ("stub", "libstub.tbd"))
    }
    assert find_hints(project, *inputs, "-no_arch_warnings") == expected_hints
    # By default the skipped library is an error, which replaces the errors for only its own symbols.
    assert list_errors(project, *inputs)[0].startswith("skipped.a: architecture x86_64 is incompatible")
    assert find_hints(project, *inputs).keys() == {"_in_slice", "_in_stub"}


def test_libraries_that_are_in_a_search_directory_but_not_in_the_link(project):
    project.create_archive("libstatic.a", compile_definitions(project, "static.s", "_in_archive"))
    project.link("-dylib", compile_definitions(project, "shared.s", "_in_dylib"), output_path="libshared.dylib")
    intel_object = compile_definitions(Project(project.directory, "x86_64"), "intel.s", "_only_for_intel")
    project.create_archive("libintel.a", intel_object)
    write_stub(project, "stub", ["_in_tbd"])
    (project.directory / "libdirectory.a").mkdir()
    user = compile_references(project, "_in_archive", "_in_dylib", "_in_tbd", "_only_for_intel")
    assert find_hints(project, user, f"-L{project.directory}") == {
        "_in_archive": "libstatic.a defines it, but is not an input of the link; add -lstatic",
        "_in_dylib": "libshared.dylib defines it, but is not an input of the link; add -lshared",
        "_in_tbd": "libstub.tbd defines it, but is not an input of the link; add -lstub",
        "_only_for_intel": None,
    }
    originals = {path: path.read_bytes() for path in project.directory.glob("lib[s]*")}
    for seed in range(20):
        for path, contents in originals.items():
            path.write_bytes(corrupt_bytes(contents, seed))
        assert len(find_hints(project, user, f"-L{project.directory}")) == 4


def test_every_symbol_gets_its_own_typing_error(project):
    generator = random.Random(1)
    names = ["".join(generator.choices("abcdefgh", k=4 + index)) + "xyz" for index in range(30)]

    def misspell(name, kind):
        index = generator.choice([0, len(name) - 3, len(name) - 2])
        head, first, second, tail = name[:index], name[index], name[index + 1], name[index + 2 :]
        middles = "q" + first + second, second, "q" + second, first + "q", first.upper() + second.upper()
        return head + middles[kind] + tail if kind < len(middles) else name[:-2] + "zy"

    misspellings = {f"_{misspell(name, index % 6)}": f"_{name}" for index, name in enumerate(names)}
    definitions = compile_definitions(project, "lib.s", *misspellings.values(), "bare")
    expected_hints = {key: f"lib.o defines {name}, which has a similar name" for key, name in misspellings.items()}
    expected_hints["_bare"] = "lib.o defines bare, which differs in the leading underscore"
    assert find_hints(project, compile_references(project, *expected_hints), definitions) == expected_hints


def test_unrelated_definitions_give_no_hint(project):
    undefined_names = "_f", "__ZN4File4openEv", "__ZN3Dog4barkEv", "_size", "_compute", "_lookup_b", "__Z", "__Z99x"
    definitions = "_g", "_open", "__ZN4Seal4barkEv", "__ZN4List4sizeEv", "_commuter", "__ZN", "__Z4294967297y"
    inputs = (
        compile_references(project, "_lookup_a", *undefined_names),
        compile_definitions(project, "lib.s", *definitions),
    )
    assert list(find_hints(project, *inputs, "-U", "_lookup_a").values()) == [None] * len(undefined_names)


def test_closest_overload_is_found_among_many_namesakes(project):
    namesakes = [f"__ZN5C{index:04}5printEi" for index in range(500)]
    definitions = compile_definitions(project, "lib.s", *namesakes, "__ZNK5C02505printEPKc")
    assert find_hints(project, compile_references(project, "__ZN5C02505printEPKc"), definitions) == {
        "C0250::print(char const*)": "lib.o defines C0250::print(char const*) const, which has other qualifiers"
    }


def test_names_that_demangle_alike_are_also_shown_mangled(project):
    user = compile_references(project, "__ZN1AC1Ev", "__ZN1AC2Ev", "__ZN1BD1Ev", "__ZN3app4main17h0123456789abcdefE")
    definitions = compile_definitions(project, "lib.s", "__ZN1BD2Ev", "__ZN3app4main17hfedcba9876543210E")
    assert find_hints(project, user, definitions) == {
        "A::A() [__ZN1AC1Ev]": None,
        "A::A() [__ZN1AC2Ev]": None,
        "B::~B()": "lib.o defines __ZN1BD2Ev, which demangles alike, but not __ZN1BD1Ev",
        "app::main::h0123456789abcdef": "lib.o defines app::main::hfedcba9876543210, "
        "which is from another build of the crate",
    }


def test_malformed_member_that_is_not_loaded_keeps_the_error(project):
    member = project.compile("member.c", "__attribute__((used)) static int needed(void) { return 1; } int other;", "-g")
    archive, user = project.create_archive("liba.a", member), compile_references(project, "_needed")
    original, member_bytes = archive.read_bytes(), member.read_bytes()
    assert find_hints(project, user, archive)["_needed"].startswith("member.c:1 (liba.a(member.o)) defines it")
    for seed in range(60):
        corrupted = bytes(corrupt_bytes(member_bytes, seed)).ljust(len(member_bytes), b"\xff")
        archive.write_bytes(original.replace(member_bytes, corrupted))
        assert list_errors(project, user, archive)[-1].startswith("undefined symbol: _needed\n")


def test_library_that_another_file_shadows(project):
    for directory, symbol in ("old", "_other"), ("new", "_recent"):
        (project.directory / directory).mkdir()
        project.create_archive(f"{directory}/libx.a", compile_definitions(project, f"{directory}.s", symbol))
    search_options = f"-L{project.directory}/old", f"-L{project.directory}/new"
    assert find_hints(project, compile_references(project, "_recent"), *search_options, "-lx") == {
        "_recent": "new/libx.a defines it, but the link uses old/libx.a instead"
    }
    write_stub(project, "new/libx.tbd", ["_other"])
    (hint,) = find_hints(project, compile_references(project, "_recent"), *search_options).values()
    assert hint.endswith("add its path, because -l selects the dylib beside it")


def test_archive_for_the_host(project):
    source = project.write_file("host.cpp", 'extern "C" void plain() {} void mangled() {}')
    tools.run(tools.get_llvm_tool("clang"), "--target=x86_64-linux-gnu", "-c", source, cwd=project.directory)
    tools.run(tools.get_llvm_tool("llvm-ar"), "rc", "libhost.a", "host.o", cwd=project.directory)
    hints = find_hints(project, compile_references(project, "_plain", "__Z7mangledv"), project.directory / "libhost.a")
    assert [*hints.values()] == 2 * ["libhost.a defines it, but has ELF objects; build that library for the target"]
