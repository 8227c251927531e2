/* Pointer authentication. The keys exist only in the emulated CPU, so the loader asks the host to sign each pointer. */
#include "darwin.h"
#include <signal.h>

#ifdef HAS_POINTER_AUTHENTICATION

uintptr_t sign_pointer(uintptr_t pointer, int key, uintptr_t modifier) {
  enum { KEY_IA, KEY_IB, KEY_DA, KEY_DB };
  switch (key) {
  case KEY_IA: __asm__("pacia %0, %1" : "+r"(pointer) : "r"(modifier)); break;
  case KEY_IB: __asm__("pacib %0, %1" : "+r"(pointer) : "r"(modifier)); break;
  case KEY_DA: __asm__("pacda %0, %1" : "+r"(pointer) : "r"(modifier)); break;
  case KEY_DB: __asm__("pacdb %0, %1" : "+r"(pointer) : "r"(modifier)); break;
  }
  return pointer;
}

void *authenticate_callback(void *function) {
  if (function && function != SIG_IGN) __asm__("autiza %0" : "+r"(function));
  return function;
}

#else

uintptr_t sign_pointer(uintptr_t pointer, int key, uintptr_t modifier) { return pointer; }
void *authenticate_callback(void *function) { return function; }

#endif
