/* The in-process part of dyld. It forwards each operation to the loader; hosted.py describes the protocol. */
#include "darwin.h"
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { REPLY = -1, SIGN_POINTER = -2, MAX_IMAGE_COUNT = 256, TLV_BLOCK_ALIGNMENT = 4096 };

static int loader_socket;
/* As in dyld, a thread holds this lock from the start of a load until its last initializer returns. */
static pthread_mutex_t load_mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int program_argc;
static char **program_argv;
char **DARWIN(environ);

int *DARWIN(_NSGetArgc)(void) { return &program_argc; }
char ***DARWIN(_NSGetArgv)(void) { return &program_argv; }
char ***DARWIN(_NSGetEnviron)(void) { return &environ; }

uintptr_t call_loader(const char *service_name, uintptr_t argument0, uintptr_t argument1, uintptr_t argument2) {
  static pthread_mutex_t socket_mutex = PTHREAD_MUTEX_INITIALIZER;
  struct { char service_name[24]; uintptr_t arguments[3]; } request = {"", {argument0, argument1, argument2}};
  struct { long syscall_number, arguments[6]; } command;
  const long *arguments = command.arguments;
  int saved_errno = errno;
  strcpy(request.service_name, service_name);
  pthread_mutex_lock(&socket_mutex);
  write(loader_socket, &request, sizeof request);
  for (;;) {
    if (read(loader_socket, &command, sizeof command) != sizeof command) _exit(EXIT_FAILURE);
    if (command.syscall_number == REPLY) break;
    long result = command.syscall_number == SIGN_POINTER
                      ? sign_pointer(arguments[0], arguments[1], arguments[2])
                      : syscall(command.syscall_number, arguments[0], arguments[1], arguments[2], arguments[3],
                                arguments[4], arguments[5]);
    write(loader_socket, &result, sizeof result);
  }
  pthread_mutex_unlock(&socket_mutex);
  errno = saved_errno;
  return arguments[0];
}

/* Calls the initializer, terminator or main function at `address` with argc, argv, envp and the apple array. */
static int call_function(uintptr_t address) {
  char *apple[] = {NULL};
  return ((int (*)(int, char **, char **, char **))address)(program_argc, program_argv, environ, apple);
}

/* Calls each function whose address `service_name` returns, until it returns 0. */
static void call_queued_functions(const char *service_name) {
  for (uintptr_t address; (address = call_loader(service_name, 0, 0, 0));) call_function(address);
}

static void run_initializers(void) { call_queued_functions("pop_initializer"); }
static void run_terminators(void) { call_queued_functions("pop_terminator"); }

static void handle_signal(int signal_number, siginfo_t *info, void *context) {
  uintptr_t context_address = (uintptr_t)&((ucontext_t *)context)->uc_mcontext;
  if (call_loader("handle_signal", signal_number, context_address, (uintptr_t)info->si_addr)) return;
  signal(signal_number, SIG_DFL);
  raise(signal_number);
}

static void install_signal_handlers(void) {
  static char signal_stack[1 << 16];
  const int signal_numbers[] = {SIGTRAP, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
  const struct sigaction action = {.sa_sigaction = handle_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, NULL);
  for (unsigned i = 0; i < ARRAY_LENGTH(signal_numbers); i++) sigaction(signal_numbers[i], &action, NULL);
}

/* Usage: host SOCKET_FD PROGRAM [ARGUMENT ...] */
int main(int argc, char **argv) {
  loader_socket = atoi(argv[1]);
  fcntl(loader_socket, F_SETFD, FD_CLOEXEC);
  program_argc = argc - 2;
  program_argv = argv + 2;
  DARWIN(environ) = environ;
  install_signal_handlers();
  uintptr_t entry_point = call_loader("load_executable", 0, 0, 0);
  atexit(run_terminators);
  pthread_mutex_lock(&load_mutex);
  run_initializers();
  pthread_mutex_unlock(&load_mutex);
  return call_function(entry_point);
}

/* The next two functions are called from assembly wrappers, which preserve the program's registers. */

uintptr_t bind_lazy_symbol(uintptr_t image_cookie, uintptr_t opcode_offset) {
  return call_loader("bind_lazy_symbol", image_cookie, opcode_offset, 0);
}

struct tlv_descriptor { void *thunk; uintptr_t key, offset; };

void *get_tlv_address(struct tlv_descriptor *descriptor) {
  static __thread char *blocks[MAX_IMAGE_COUNT]; /* indexed by key */
  if (descriptor->key == 0 || descriptor->key >= MAX_IMAGE_COUNT) abort();
  char **block = &blocks[descriptor->key];
  if (!*block) {
    struct { void *address; size_t size; } template;
    call_loader("find_tlv_template", descriptor->key, (uintptr_t)&template, 0);
    *block = memcpy(aligned_alloc(TLV_BLOCK_ALIGNMENT, template.size), template.address, template.size);
  }
  return *block + descriptor->offset;
}

extern int __cxa_thread_atexit_impl(void (*destructor)(void *), void *object, void *dso_symbol);

void DARWIN(_tlv_atexit)(void (*destructor)(void *), void *object) {
  void *dso_symbol = &loader_socket; /* any address in the host identifies it */
  __cxa_thread_atexit_impl(authenticate_callback(destructor), object, dso_symbol);
}

_Bool DARWIN(_dyld_find_unwind_sections)(uintptr_t address, uintptr_t result_address) {
  return call_loader("find_unwind_sections", address, result_address, 0);
}

/* These are no-ops, because images are never unloaded. */
void DARWIN(_dyld_register_func_for_remove_image)(void *callback) {}
int DARWIN(dlclose)(void *handle) { return 0; }

static __thread const char *dlerror_message;

uintptr_t DARWIN(dlopen)(uintptr_t path, int mode) {
  pthread_mutex_lock(&load_mutex);
  uintptr_t handle = call_loader("dlopen", path, (uintptr_t)__builtin_return_address(0), 0);
  run_initializers();
  pthread_mutex_unlock(&load_mutex);
  dlerror_message = handle ? NULL : "image not found";
  return handle;
}

void DARWIN(_dyld_lazy_load)(volatile uint32_t *flag, uintptr_t header) {
  pthread_mutex_lock(&load_mutex);
  uintptr_t handle = call_loader("open_lazy_dylib", (uintptr_t)flag, header, 0);
  run_initializers();
  if (!*flag) call_loader("bind_lazy_dylib", (uintptr_t)flag, header, handle);
  pthread_mutex_unlock(&load_mutex);
}

uintptr_t DARWIN(dlsym)(uintptr_t handle, uintptr_t name) {
  uintptr_t address = call_loader("dlsym", handle, name, 0);
  dlerror_message = address ? NULL : "symbol not found";
  return address;
}

const char *DARWIN(dlerror)(void) {
  const char *message = dlerror_message;
  dlerror_message = NULL;
  return message;
}
