/* Miscellaneous libSystem symbols that glibc does not define, or defines with different constants or layouts. */
#include "darwin.h"
#include <ctype.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

enum { CACHED_RUNE_COUNT = 256, DARWIN_CTYPE_A = 0x100 };

uintptr_t DARWIN(__stack_chk_guard) = 0x5ca1ab1e0ddba100;

struct {
  char header[60];
  uint32_t rune_types[CACHED_RUNE_COUNT];
  int32_t lowercase_map[CACHED_RUNE_COUNT], uppercase_map[CACHED_RUNE_COUNT];
} DARWIN(_DefaultRuneLocale);

__attribute__((constructor)) static void initialize_rune_locale(void) {
  /* One predicate for each bit from _CTYPE_A (0x100) to _CTYPE_R (0x40000). */
  int (*predicates[])(int) = {isalpha, iscntrl, isdigit,  isgraph, islower, ispunct,
                              isspace, isupper, isxdigit, isblank, isprint};
  for (int rune = 0; rune < CACHED_RUNE_COUNT; rune++) {
    for (unsigned bit = 0; bit < ARRAY_LENGTH(predicates); bit++)
      if (predicates[bit](rune)) DARWIN(_DefaultRuneLocale).rune_types[rune] |= DARWIN_CTYPE_A << bit;
    DARWIN(_DefaultRuneLocale).lowercase_map[rune] = tolower(rune);
    DARWIN(_DefaultRuneLocale).uppercase_map[rune] = toupper(rune);
  }
}

int DARWIN(__maskrune)(unsigned rune, unsigned long mask) {
  return rune < CACHED_RUNE_COUNT ? DARWIN(_DefaultRuneLocale).rune_types[rune] & mask : 0;
}

int DARWIN(__maskrune_l)(unsigned rune, unsigned long mask) { return DARWIN(__maskrune)(rune, mask); }

/* Only the C locale is supported. */
char *DARWIN(setlocale)(int category, char *name) { return !name || !*name || !strcmp(name, "C") ? "C" : NULL; }
void *DARWIN(newlocale)(int mask, char *name) { return DARWIN(setlocale)(0, name); }
int DARWIN(freelocale)(void *locale) { return 0; }

/* Only signals with the same number on Darwin and Linux are supported. sigaction ignores sa_mask and sa_flags. */
sighandler_t DARWIN(signal)(int signal_number, sighandler_t handler) {
  const int supported_mask = 1 << SIGHUP | 1 << SIGINT | 1 << SIGQUIT | 1 << SIGPIPE | 1 << SIGALRM | 1 << SIGTERM;
  return supported_mask >> signal_number & 1 ? signal(signal_number, authenticate_callback(handler)) : SIG_ERR;
}

int DARWIN(sigaction)(int signal_number, sighandler_t *action, sighandler_t *old_action) {
  sighandler_t old_handler = action ? DARWIN(signal)(signal_number, *action) : SIG_ERR;
  if (old_action) *old_action = old_handler;
  return old_handler == SIG_ERR ? -1 : 0;
}

int DARWIN(clock_gettime)(int clock_id, struct timespec *result) {
  enum { DARWIN_CLOCK_REALTIME = 0, DARWIN_CLOCK_PROCESS_CPUTIME_ID = 12, DARWIN_CLOCK_THREAD_CPUTIME_ID = 16 };
  switch (clock_id) {
  case DARWIN_CLOCK_REALTIME: return clock_gettime(CLOCK_REALTIME, result);
  case DARWIN_CLOCK_PROCESS_CPUTIME_ID: return clock_gettime(CLOCK_PROCESS_CPUTIME_ID, result);
  case DARWIN_CLOCK_THREAD_CPUTIME_ID: return clock_gettime(CLOCK_THREAD_CPUTIME_ID, result);
  default: return clock_gettime(CLOCK_MONOTONIC, result);
  }
}

int DARWIN(CCRandomGenerateBytes)(void *buffer, size_t size) { return getrandom(buffer, size, 0) == size ? 0 : -1; }

void DARWIN(memset_pattern16)(char *destination, char *pattern, size_t size) {
  for (size_t i = 0; i < size; i++) destination[i] = pattern[i % 16];
}

size_t DARWIN(strlcpy)(char *destination, char *source, size_t size) {
  return snprintf(destination, size, "%s", source);
}

size_t DARWIN(__strlcpy_chk)(char *destination, char *source, size_t size) {
  return DARWIN(strlcpy)(destination, source, size);
}

_Complex double DARWIN(__sincos_stret)(double angle) { return __builtin_complex(sin(angle), cos(angle)); }
_Complex float DARWIN(__sincosf_stret)(float angle) { return __builtin_complex(sinf(angle), cosf(angle)); }
