#include <stdio.h>

#include "provider.h"

int main(void) {
    int is_enabled = SAMPLE_VALUE_ENABLED() != 0;
    SAMPLE_VALUE(41 + is_enabled);
    printf("enabled %d\n", is_enabled);
}
