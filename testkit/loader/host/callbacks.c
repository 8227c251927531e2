/* The functions that only pass a function pointer of the program to glibc, which cannot call a signed pointer. */
#include "darwin.h"
#include <pthread.h>
#include <stdlib.h>

extern int __cxa_atexit(void (*function)(void *), void *argument, void *dso_symbol);

int DARWIN(atexit)(void *function) { return atexit(authenticate_callback(function)); }

int DARWIN(__cxa_atexit)(void *function, void *argument, void *dso_symbol) {
  return __cxa_atexit(authenticate_callback(function), argument, dso_symbol);
}

void DARWIN(qsort)(void *elements, size_t element_count, size_t element_size, void *compare) {
  qsort(elements, element_count, element_size, authenticate_callback(compare));
}

void *DARWIN(bsearch)(void *key, void *elements, size_t element_count, size_t element_size, void *compare) {
  return bsearch(key, elements, element_count, element_size, authenticate_callback(compare));
}

int DARWIN(pthread_create)(pthread_t *thread, pthread_attr_t *attributes, void *function, void *argument) {
  return pthread_create(thread, attributes, authenticate_callback(function), argument);
}
