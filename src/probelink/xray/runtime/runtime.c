// The XRay runtime. It is a single translation unit, so that the code that records an event is inlined into one
// function. Each included file depends only on the files that are included before it.
//
// This code uses only general-purpose registers, which the trampolines save. Code that can clobber other registers (a
// user handler, libc, or a system call on AArch64) must be called through call_preserving_registers().
//
// Every instrumented binary links a copy of the runtime, which keeps the trampolines within branch range of its sleds.
// All copies share `process` and `current_thread`, because the dynamic linker binds each to a single definition.

#include "base.h"

#if defined(__x86_64__)
#include "x86_64.h"
#elif defined(__aarch64__)
#include "aarch64.h"
#elif defined(__arm__)
#include "arm.h"
#elif defined(__hexagon__)
#include "hexagon.h"
#endif

#include "system.h"

#include "log.h"
#include "process.h"

#include "clock.c"
#include "log.c"
#include "threads.c"
#include "patcher.c"
#include "recorder.c"
#include "binaries.c"
#include "startup.c"
#include "interface.c"

#ifdef FREESTANDING
#include "freestanding.c"
#endif
