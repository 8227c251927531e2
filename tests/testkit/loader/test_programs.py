"""Single-image programs run under the loader and call its libSystem."""

import signal
import subprocess

import pytest


def build_program(project, source, *flags):
    return project.link(project.compile("main.c", source, "-O1", *flags))


def test_pointers_are_rebased_by_the_slide(project):
    source = r"""
        #include <stdio.h>
        extern char _mh_execute_header;
        const char *strings[] = {"zero", "one"}, **second_string = &strings[1];
        char *tagged = (char *)&second_string + 0x1200000000000000;
        int (*print)(const char *) = puts;
        char zero_filled[1 << 20];
        int main(int argc, char **argv) {
          print(*second_string);
          printf("%d %lx %d %s", (long)&_mh_execute_header != 0x100000000, tagged - (char *)&second_string,
                 zero_filled[sizeof zero_filled - argc], argv[1]);
          return 7;
        }"""
    result = project.run(build_program(project, source), "an argument", check=False)
    assert (result.returncode, result.stdout) == (7, "one\n1 1200000000000000 0 an argument")


def test_variadic_calls_and_lazy_binding_preserve_every_argument(classic_project):
    source = r"""
        #include <math.h>
        #include <stdarg.h>
        #include <stdio.h>
        static void log_message(const char *format, ...) {
          va_list arguments;
          va_start(arguments, format);
          vfprintf(stderr, format, arguments);
        }
        int main(int argc, char **argv) {
          for (int i = 0; i < 2; i++)
            printf("%d %s %.1f %lld %c %d %d %d %.2f|",
                   i, "s", 2.5, 1LL << 40, 'c', 6, 7, 8, pow(argc + 0.5, argc + 1));
          log_message("%s %.1f %d", "list", 0.5, -1);
          if (argc > 5) puts("never called");
        }"""
    result = classic_project.run(build_program(classic_project, source, "-fno-builtin"))
    assert result.stdout == "0 s 2.5 1099511627776 c 6 7 8 2.25|1 s 2.5 1099511627776 c 6 7 8 2.25|"
    assert result.stderr == "list 0.5 -1"
    assert result.bound_lazily == ["_pow", "_printf", "_vfprintf"]


def test_initializers_and_exit_handlers_run_in_order(project):
    source = r"""
        #include <stdio.h>
        #include <stdlib.h>
        static void handle_exit(void) { puts("atexit"); }
        __attribute__((constructor)) static void initialize_first(int argc) { printf("first %d\n", argc); }
        __attribute__((constructor)) static void initialize_second(void) { puts("second"); }
        static void terminate(void) { puts("terminator"); }
        __attribute__((used, section("__DATA,__mod_term_func,mod_term_funcs"))) static void *terminator = terminate;
        int main(void) { atexit(handle_exit); puts("main"); }"""
    assert project.run(build_program(project, source)).stdout == "first 1\nsecond\nmain\natexit\nterminator\n"


def test_thread_locals_are_separate_for_each_thread(project):
    source = r"""
        #include <pthread.h>
        #include <stdio.h>
        int shared = 100;
        __thread int counter = 5, zero, *pointer = &shared;
        pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
        static void *run_worker(void *unused) {
          for (int i = 0; i < 1000; i++) { pthread_mutex_lock(&lock); ++*pointer; pthread_mutex_unlock(&lock); }
          return (void *)(long)(++counter + ++zero);
        }
        int main(void) {
          pthread_t threads[3];
          void *result;
          counter = 50;
          for (int i = 0; i < 3; i++) pthread_create(&threads[i], 0, run_worker, 0);
          for (int i = 0; i < 3; i++) pthread_join(threads[i], &result), printf("%ld ", (long)result);
          printf("%d %d %d", counter, zero, shared);
        }"""
    assert project.run(build_program(project, source)).stdout == "7 7 7 50 0 3100"


def test_functions_inlined_by_darwin_headers_work(classic_project):
    source = r"""
        #include <ctype.h>
        #include <errno.h>
        #include <locale.h>
        #include <math.h>
        #include <setjmp.h>
        #include <stdio.h>
        #include <stdlib.h>
        int main(int argc, char **argv) {
          for (int c; (c = getc_unlocked(stdin)) != EOF;)
            putc_unlocked(isdigit(c) ? '#' : isspace(c) ? '_' : ispunct(c) ? '.' : toupper(c), stdout);
          jmp_buf jump_buffer;
          if (!setjmp(jump_buffer)) longjmp(jump_buffer, 1);
          printf(" %d %s", !fopen("missing", "r") && errno == ENOENT, getenv("GREETING"));
          printf(" %s %d", setlocale(LC_ALL, "C"), !setlocale(LC_COLLATE, "invalid"));
          printf(" %.3f %.3f %.3f %.3f", sin(argc), cos(argc), sinf(argc + 1), cosf(argc + 1));
        }"""
    result = classic_project.run(build_program(classic_project, source), input="a1 b!", env={"GREETING": "hello"})
    assert result.stdout == "A#_B. 1 hello C 1 0.841 0.540 0.909 -0.416"


def test_crash_report_is_symbolized(classic_project):
    result = classic_project.run(
        build_program(classic_project, 'int main(void) { *(volatile char *)"text" = 0; }'), check=False
    )
    assert result.returncode == -signal.SIGSEGV
    assert "at a.out 0x1" in result.stderr and "_main+" in result.stderr


def test_data_const_is_read_only_after_fixups(project):
    source = "int value, *const pointer = &value; int main(void) { int **volatile p = (int **)&pointer; *p = 0; }"
    assert project.run(build_program(project, source), check=False).returncode == -signal.SIGSEGV


def test_call_to_an_unimplemented_function_reports_its_name(classic_project):
    source = "int kqueue(void); int main(int argc, char **argv) { return argc > 1 ? kqueue() : 0; }"
    program = build_program(classic_project, source)
    classic_project.run(program)
    with pytest.raises(AssertionError, match="_kqueue, which the loader's libSystem does not implement"):
        classic_project.run(program, "call it")


def test_infinite_loop_times_out(classic_project):
    with pytest.raises(subprocess.TimeoutExpired):
        classic_project.run(build_program(classic_project, "int main(void) { for (;;); }"), timeout=0.2)
