// Rebases, binds, an initializer, a zero-fill variable and merged strings.
#include <stdio.h>
#include <string.h>

static int initialized_value;
static char zero_filled[1 << 20];
const char *words[] = {"rebased", "pointer"};
size_t (*volatile measure_length)(const char *) = strlen;

__attribute__((constructor)) static void initialize_value(void) { initialized_value = (int)measure_length(words[0]); }

int main(int argc, char **argv) {
    zero_filled[argc] = 1;
    printf("%s %s %d %d\n", words[0], words[1], initialized_value, zero_filled[1] + zero_filled[sizeof zero_filled - 1]);
}
