// Each thread has its own copy of an initialized, a zero-fill and an imported thread-local variable.
#include <pthread.h>
#include <stdio.h>

extern _Thread_local int library_counter;
_Thread_local int initialized = 7, zero_filled;

static void *increment_variables(void *argument) {
    printf("%d %d %d\n", ++initialized, ++zero_filled, ++library_counter);
    return argument;
}

int main(void) {
    pthread_t thread;
    increment_variables(NULL);
    pthread_create(&thread, NULL, increment_variables, NULL);
    pthread_join(thread, NULL);
    increment_variables(NULL);
}
