// Calls, data and weak coalescing across images, and a bundle that binds to this executable.
#include <dlfcn.h>
#include <stdio.h>

extern int library_value;
int add_numbers(int, int), call_weak_function(void);

int host_value = 8;
__attribute__((weak)) int get_weak_value(void) { return 2; }

int main(void) {
    void *bundle = dlopen("./plugin.bundle", RTLD_NOW);
    if (!bundle) return 1;
    int (*get_plugin_value)(void) = dlsym(bundle, "get_plugin_value");
    printf("%d %d %d\n", add_numbers(library_value, 1), call_weak_function(), get_plugin_value());
}
