#include <stdarg.h>
#include <stdint.h>

/* The host symbol to which the loader binds libSystem's `name`. */
#define DARWIN(name) darwin_##name

#define ARRAY_LENGTH(array) (sizeof(array) / sizeof *(array))

/* Calls the method `service_name` of the class Dyld in dyld.py, and returns its result. */
uintptr_t call_loader(const char *service_name, uintptr_t argument0, uintptr_t argument1, uintptr_t argument2);

/* Returns `pointer` signed with `key` and `modifier`. Only the host for arm64e signs and authenticates pointers. */
uintptr_t sign_pointer(uintptr_t pointer, int key, uintptr_t modifier);

/* Returns the address that the program's C function pointer `function` refers to. Calling it faults if the signature
   is wrong. */
void *authenticate_callback(void *function);

/* Darwin's arm64 ABI passes every variadic argument on the stack, and its va_list points to the next argument.
   TO_LINUX_VA_LIST converts such a va_list. DARWIN_VA_START declares `list` and starts it after `last_parameter`. */
#ifdef __aarch64__
typedef void *darwin_va_list;
#define TO_LINUX_VA_LIST(list) ((va_list){.__stack = list})
#define DARWIN_VA_START(list, last_parameter) \
  va_list list; \
  va_start(list, last_parameter); \
  list.__gr_offs = list.__vr_offs = 0
#else
typedef va_list darwin_va_list;
#define TO_LINUX_VA_LIST(list) list
#define DARWIN_VA_START(list, last_parameter) \
  va_list list; \
  va_start(list, last_parameter)
#endif
