"""Links Lua for the 32-bit targets and runs a script. The emulated libSystem cannot run Lua's test suite."""

import shutil

import pytest

from testkit import structure
from testkit.packages import fetch_lua_source, get_cached_directory
from testkit.project import Project

EXCLUDED_SOURCES = (
    "lua.c",
    "luac.c",
    "onelua.c",
    "ltests.c",
    "linit.c",
    "liolib.c",
    "loslib.c",
    "loadlib.c",
    "ldblib.c",
)
HOST_SOURCE = r"""
    #include <stdarg.h>
    #include <stdio.h>
    #include <string.h>
    #include "lauxlib.h"
    #include "lualib.h"

    char *strchr(const char *s, int c) { while (*s != c) if (!*s++) return 0; return (char *)s; }
    char *strpbrk(const char *s, const char *set) { for (; *s; s++) if (strchr(set, *s)) return (char *)s; return 0; }
    long time(long *unused) { return 1; }
    int snprintf(char *buffer, size_t size, const char *format, ...) {  // Formats one nonnegative integer.
        va_list arguments;
        va_start(arguments, format);
        unsigned value = va_arg(arguments, long long), length = 1;
        for (unsigned quotient = value; quotient > 9; quotient /= 10) length++;
        for (int index = length; index--; value /= 10) buffer[index] = '0' + value % 10;
        return length;
    }
    #ifdef __arm__
    long long __udivdi3(long long a, long long b) { return (unsigned)a / (unsigned)b; }  // Operands fit in 32 bits.
    long long __umoddi3(long long a, long long b) { return (unsigned)a % (unsigned)b; }
    __asm__(".text\n.arm\n.p2align 2\n.globl _setjmp, _longjmp\n"
            "_setjmp: mov ip, sp\n stm r0, {r4-r12, lr}\n mov r0, #0\n bx lr\n"
            "_longjmp: ldm r0, {r4-r12, lr}\n mov sp, ip\n mov r0, r1\n bx lr");
    #else
    #define FOR_EACH_PAIR(op) op " x19, x20, [x0]\n" op " x21, x22, [x0, 16]\n" op " x23, x24, [x0, 32]\n" \
                     op " x25, x26, [x0, 48]\n" op " x27, x28, [x0, 64]\n" op " x29, x30, [x0, 80]\n"
    __asm__(".text\n.p2align 2\n.globl _setjmp, _longjmp\n"
            "_setjmp:" FOR_EACH_PAIR("stp") "mov x2, sp\n str x2, [x0, 96]\n mov w0, 0\n ret\n"
            "_longjmp:" FOR_EACH_PAIR("ldp") "ldr x2, [x0, 96]\n mov sp, x2\n mov w0, w1\n ret");
    #endif

    int main(int argc, char **argv) {
        lua_State *L = luaL_newstate();
        luaL_requiref(L, "_G", luaopen_base, 1);
        luaL_requiref(L, "table", luaopen_table, 1);
        luaL_requiref(L, "string", luaopen_string, 1);
        luaL_requiref(L, "coroutine", luaopen_coroutine, 1);
        if (luaL_dostring(L, argv[1])) puts(lua_tostring(L, -1));
        lua_close(L);
    }
"""
LUA_SCRIPT = """
    local function fib(n) return n < 2 and n or fib(n - 1) + fib(n - 2) end
    local numbers = {}
    for n in coroutine.wrap(function() for i = 12, 1, -1 do coroutine.yield(fib(i)) end end) do
        numbers[#numbers + 1] = n
    end
    table.sort(numbers)
    collectgarbage()
    local doubler = setmetatable({}, {__index = function(_, key) return key:rep(2):reverse() end})
    print(table.concat(numbers, " "), doubler.ab, select(2, pcall(error, "caught")), load("return 6 * 7")())
"""
EXPECTED_OUTPUT = "1 1 2 3 5 8 13 21 34 55 89 144\tbaba\tcaught\t42\n"


def build_lua_objects(arch):
    """Return Lua's cached objects for `arch`. On ARM, the files alternate between ARM and Thumb code."""

    def compile_sources(directory):
        project = Project(directory, arch)
        for header in fetch_lua_source().glob("*.h"):
            shutil.copy(header, directory)
        sources = {
            path.name: path.read_text()
            for path in sorted(fetch_lua_source().glob("*.c"))
            if path.name not in EXCLUDED_SOURCES
        }
        for index, (name, source) in enumerate(sources.items()):
            mode_flags = [] if arch == "arm64_32" else ["-mthumb" if index % 2 else "-marm"]
            project.compile(name, source, "-O1", "-g", "-D_FORTIFY_SOURCE=0", *mode_flags)

    return sorted(get_cached_directory(f"mixed-lua-{arch}", compile_sources).glob("*.o"))


@pytest.mark.parametrize("arch", ["armv7", "armv7k", "arm64_32"])
def test_lua_runs_and_matches_ld64(tmp_path, arch):
    project = Project(tmp_path, arch)
    host_object = project.compile(
        "host.c", HOST_SOURCE, "-fno-builtin", "-D_FORTIFY_SOURCE=0", f"-I{fetch_lua_source()}"
    )
    objects, options = (
        [host_object, *build_lua_objects(arch)],
        ["-undefined", "dynamic_lookup", *structure.LD64_OPTIONS],
    )
    actual = project.link(*objects, *options)
    assert project.run(actual, LUA_SCRIPT).stdout == EXPECTED_OUTPUT
    expected = project.link(*objects, *options, linker="ld64", output_path="ld64")
    assert structure.diff(actual.output_path, expected.output_path) == []

    merged_object = project.link("-r", "-keep_private_externs", *objects, output_path="merged.o")
    # In the debug map, the size of a merged function includes the padding after it.
    assert (
        structure.diff(project.link(merged_object, *options).output_path, expected.output_path, ignore=["stabs"]) == []
    )
    image = project.link(merged_object, *options, "-dead_strip", linker="ld64")
    assert project.run(image, LUA_SCRIPT).stdout == EXPECTED_OUTPUT
    merged_object = project.link("-r", *objects, linker="ld64", output_path="merged.o")
    assert project.run(project.link(merged_object, *options, "-dead_strip"), LUA_SCRIPT).stdout == EXPECTED_OUTPUT
