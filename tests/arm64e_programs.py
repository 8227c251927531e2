"""Programs with every kind of signed pointer that clang emits for arm64e, and an editor for those pointers."""

import hashlib
import struct
from typing import NamedTuple

from testkit.structure.image import LC_CODE_SIGNATURE, Image

# Each mask selects one bit of a signing field of a chained pointer.
SIGNING_FIELD_MASKS = {"discriminator": 1 << 32, "address diversity": 1 << 48, "key": 1 << 49}


class Program(NamedTuple):
    sources: dict[str, str]  # by file name
    expected_output: str = ""
    flags: tuple[str, ...] = ()

    def compile_objects(self, project, *flags):
        return [project.compile(name, source, *self.flags, *flags) for name, source in self.sources.items()]


C_MAIN = r"""
    #include <dlfcn.h>
    #include <pthread.h>
    #include <ptrauth.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    int twice(int), shared(void), dispatch(int), (*get_twice(void))(int);
    extern __thread int zeroed;
    extern int numbers[];
    __thread int counter = 5;
    static int negate(int value) { return -value; }
    __attribute__((weak)) int shared(void) { return 7; }
    __attribute__((visibility("hidden"))) int (*unreferenced)(int) = negate;
    int (*local_function)(int) = negate, (*const foreign_function)(int) = twice, (*weak_function)(void) = shared;
    int (*imported_function)(const char *) = puts;
    int (*__ptrauth(ptrauth_key_asib, 1, 0x1234) key_ib)(int) = twice;
    int *__ptrauth(ptrauth_key_asda, 1, 0xFFFF) key_da = &numbers[2];
    FILE **__ptrauth(ptrauth_key_asdb, 0, 77) key_db = &__stdoutp + 1;
    int *plain_pointer = &numbers[1];
    FILE **near_import = &__stdoutp - 3, **far_import = &__stdoutp + 100000;
    char *tagged_pointer = (char *)numbers + (0x5AUL << 56);
    static int compare(const void *left, const void *right) { return *(int *)left - *(int *)right; }
    static void *run_thread(void *argument) { return (void *)(long)(counter + zeroed); }
    __attribute__((constructor)) static void initialize(void) { counter++; }
    __attribute__((destructor)) static void finalize(void) { puts("finalized"); }
    int main(void) {
        pthread_t thread;
        void *result;
        size_t (*get_length)(const char *) = dlsym(RTLD_DEFAULT, "strlen");
        imported_function("imported");
        qsort(numbers, 3, sizeof(int), compare);
        pthread_create(&thread, NULL, run_thread, NULL);
        pthread_join(thread, &result);
        printf("%d %d %d %d %d\n", local_function(1), foreign_function(2), weak_function(), key_ib(4), shared());
        fprintf(key_db[-1], "%d %d %d %ld %zu\n", *key_da, *plain_pointer, counter, (long)result, get_length("abc"));
        fprintf(near_import[3], "%d %d %d ", get_twice() == foreign_function, dispatch(1), imported_function == puts);
        fprintf(far_import[-100000], "%lx\n", (unsigned long)(tagged_pointer - (char *)numbers) >> 56);
    }
"""
C_LIBRARY = """
    __thread int zeroed;
    int numbers[] = {30, 10, 20};
    int twice(int value) { return 2 * value; }
    int (*get_twice(void))(int) { return twice; }
    __attribute__((weak)) int shared(void) { return 7; }
    int dispatch(int index) {
        static void *labels[] = {&&first, &&second};
        goto *labels[index];
        first: return 11;
        second: return 12;
    }
"""
C_OUTPUT = "imported\n-1 4 7 8 7\n30 20 6 5 3\n1 12 1 5a\nfinalized\n"
C_PROGRAM = Program({"main.c": C_MAIN, "library.c": C_LIBRARY}, C_OUTPUT)

CXX_DECLARATIONS = r"""
    #include <exception>
    #include <typeinfo>
    extern "C" int printf(const char *, ...);
    struct Shape { virtual ~Shape(); virtual int count_corners() const = 0; int get_one() const { return 1; } };
    struct Named { virtual const char *get_name() const { return "unnamed"; } };
    struct Square : virtual Shape, Named {
        int count_corners() const override;
        const char *get_name() const override { return "square"; }
    };
    struct Failure : std::exception { const char *what() const noexcept override { return "failure"; } };
    struct Guard { const char *name; ~Guard() { printf("~%s\n", name); } };
    template <int N> struct Polygon : Shape { int count_corners() const override { return N; } };
    inline int count_calls() { static int call_count; return ++call_count; }
    Shape *create_triangle();
    void fail();
"""
CXX_MAIN = r"""
    int (Shape::*members[])() const = {&Shape::count_corners, &Shape::get_one};
    int first_call = count_calls();
    Guard global_guard{"global"};
    thread_local Guard thread_guard{"thread"};
    Square square;
    int main() {
        Shape *shape = &square, *triangle = create_triangle();
        Named *named = dynamic_cast<Named *>(shape);
        bool is_same_type = typeid(*triangle) == typeid(Polygon<3>);
        printf("%d %d %s %d\n", shape->count_corners(), triangle->count_corners(), named->get_name(), is_same_type);
        printf("%d %d %d %s\n", (shape->*members[0])(), (shape->*members[1])(), count_calls(), thread_guard.name);
        delete triangle;
        try { fail(); } catch (const std::exception &error) { printf("%s\n", error.what()); }
    }
"""
CXX_LIBRARY = r"""
    Shape::~Shape() {}
    int Square::count_corners() const { return 4; }
    Shape *create_triangle() { count_calls(); return new Polygon<3>; }
    __attribute__((noinline)) static void throw_failure() { Guard guard{"inner"}; throw Failure(); }
    // The escape, a DW_CFA_nop, has no compact encoding, so a CIE also refers to the personality.
    void fail() { Guard guard{"outer"}; asm(".cfi_escape 0"); throw_failure(); }
"""
CXX_PROGRAM = Program(
    {"main.cpp": CXX_DECLARATIONS + CXX_MAIN, "library.cpp": CXX_DECLARATIONS + CXX_LIBRARY},
    "4 3 square 1\n4 1 3 thread\n~inner\n~outer\nfailure\n~thread\n~global\n",
)

OBJC_DECLARATIONS = """
    @protocol Round - (int)radius; @optional + (int)limit; @property(readonly) int area; @end
    __attribute__((objc_root_class)) @interface Root { Class isa; } + (id)make; - (int)size; @end
    @interface Shape : Root <Round> { SEL action; int (^measure)(int); } @property int width; @end
    @interface Shape (Extra) <Round> - (int)extra; @property(readonly) int depth; @end
    int apply(int (^)(int));
"""
OBJC_MAIN = """
    @implementation Shape
    + (void)load {}
    + (id)make { return @"shape"; }
    - (int)size { action = @selector(radius); return [super size] + measure(1); }
    - (int)radius { return 1; }
    @end
    int (^global_block)(int) = ^(int value) { return value + 1; };
    int main(void) {
        __block int total = [[Shape make] extra] + (@protocol(Round) != 0);
        @try { return apply(^(int value) { return total += value; }); } @catch (Shape *shape) { return [shape size]; }
    }
"""
OBJC_OWN_CLASS_CATEGORY = """
    @implementation Shape (Extra)
    - (int)extra { return [self radius] + (long)@"shape"; }
    - (int)depth { return [[Root make] size]; }
    @end
"""
OBJC_IMPORTED_CLASS_CATEGORY = """
    @interface Root (Added) <Round> @end
    @implementation Root (Added) - (int)radius { return 2; } + (int)limit { return (long)@protocol(Round); } @end
    int apply(int (^block)(int)) { return block(2); }
"""
# clang 22 calls no selector stubs.
SELECTOR_STUB_CALL = """
    .globl _send
    .no_dead_strip _send
    .p2align 2
    _send: b "_objc_msgSend$size"
    .subsections_via_symbols
"""
OBJC_PROGRAM = Program(
    {
        "added.m": OBJC_DECLARATIONS + OBJC_IMPORTED_CLASS_CATEGORY,
        "extra.m": OBJC_DECLARATIONS + OBJC_OWN_CLASS_CATEGORY,
        "send.s": SELECTOR_STUB_CALL,
        "shape.m": OBJC_DECLARATIONS + OBJC_MAIN,
    },
    flags=("-w", "-fblocks"),
)


def find_symbol_offset(path, name):
    image = Image(path)
    return next(symbol.value - image.base for symbol in image.symbols if symbol.name == name)


def flip_bits(path, output_path, offset, mask):
    """Copy the image at `path`, inverting `mask` in the word at the image offset `offset`, and hash its pages again."""
    image = Image(path)
    contents, section = bytearray(image.file_contents), image.find_section_at(offset)
    struct.pack_into("<Q", contents, section.file_offset + offset - section.start, image.read_integer(offset, 8) ^ mask)
    signature_offset, _ = image.read_command(LC_CODE_SIGNATURE, "<II")
    for start in range(0, signature_offset, 0x1000):
        page = slice(start, min(start + 0x1000, signature_offset))
        old_digest, new_digest = (hashlib.sha256(data[page]).digest() for data in (image.file_contents, contents))
        contents[signature_offset:] = contents[signature_offset:].replace(old_digest, new_digest)
    output_path.write_bytes(contents)
    return output_path
