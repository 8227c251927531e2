/* Darwin's pthreads and dispatch semaphores. A Darwin synchronization object is a signature followed by zero bytes.
   The host uses those bytes for a pointer to the equivalent Linux object, which it allocates on first use. */
#include "darwin.h"
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <time.h>

enum {
  DARWIN_PTHREAD_MUTEX_RECURSIVE = 2,
  RECURSIVE_MUTEX_SIGNATURE = 0x32AAABA2,
  DARWIN_ETIMEDOUT = 60,
  NANOSECONDS_PER_SECOND = 1000000000,
};

typedef union { pthread_mutex_t mutex; pthread_cond_t condition; pthread_rwlock_t rwlock; } LinuxObject;
typedef struct { long signature; LinuxObject *linux_object; } DarwinObject;
typedef struct { long signature; int type; } DarwinMutexAttributes;
typedef struct { long signature; pthread_once_t state; } DarwinOnceControl;

static LinuxObject *get_linux_object(DarwinObject *object) {
  LinuxObject *existing_object = __atomic_load_n(&object->linux_object, __ATOMIC_ACQUIRE);
  if (existing_object) return existing_object;
  LinuxObject *new_object = calloc(1, sizeof *new_object);
  if (object->signature == RECURSIVE_MUTEX_SIGNATURE)
    new_object->mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
  if (!__sync_bool_compare_and_swap(&object->linux_object, NULL, new_object)) free(new_object);
  return object->linux_object;
}

/* Defines a function whose only parameter is the object. `member` selects the type in LinuxObject. */
#define DEFINE_OBJECT_FUNCTION(name, member) \
  int DARWIN(name)(DarwinObject *object) { return name(&get_linux_object(object)->member); }
DEFINE_OBJECT_FUNCTION(pthread_mutex_lock, mutex)
DEFINE_OBJECT_FUNCTION(pthread_mutex_trylock, mutex)
DEFINE_OBJECT_FUNCTION(pthread_mutex_unlock, mutex)
DEFINE_OBJECT_FUNCTION(pthread_cond_signal, condition)
DEFINE_OBJECT_FUNCTION(pthread_cond_broadcast, condition)
DEFINE_OBJECT_FUNCTION(pthread_rwlock_rdlock, rwlock)
DEFINE_OBJECT_FUNCTION(pthread_rwlock_wrlock, rwlock)
DEFINE_OBJECT_FUNCTION(pthread_rwlock_unlock, rwlock)

#define DEFINE_INIT_AND_DESTROY(kind) \
  int DARWIN(pthread_##kind##_init)(DarwinObject *object, DarwinMutexAttributes *attributes) { \
    _Bool is_recursive = attributes && attributes->type == DARWIN_PTHREAD_MUTEX_RECURSIVE; \
    *object = (DarwinObject){is_recursive ? RECURSIVE_MUTEX_SIGNATURE : 0}; \
    return 0; \
  } \
  int DARWIN(pthread_##kind##_destroy)(DarwinObject *object) { \
    free(object->linux_object); \
    object->linux_object = NULL; \
    return 0; \
  }
DEFINE_INIT_AND_DESTROY(mutex)
DEFINE_INIT_AND_DESTROY(cond)
DEFINE_INIT_AND_DESTROY(rwlock)

int DARWIN(pthread_mutexattr_settype)(DarwinMutexAttributes *attributes, int type) {
  attributes->type = type;
  return 0;
}

int DARWIN(pthread_mutexattr_init)(DarwinMutexAttributes *attributes) {
  return DARWIN(pthread_mutexattr_settype)(attributes, 0);
}

int DARWIN(pthread_mutexattr_destroy)(DarwinMutexAttributes *attributes) { return 0; }

int DARWIN(pthread_cond_wait)(DarwinObject *condition, DarwinObject *mutex) {
  return pthread_cond_wait(&get_linux_object(condition)->condition, &get_linux_object(mutex)->mutex);
}

int DARWIN(pthread_cond_timedwait)(DarwinObject *condition, DarwinObject *mutex, struct timespec *deadline) {
  pthread_cond_t *linux_condition = &get_linux_object(condition)->condition;
  int error = pthread_cond_timedwait(linux_condition, &get_linux_object(mutex)->mutex, deadline);
  return error == ETIMEDOUT ? DARWIN_ETIMEDOUT : error;
}

int DARWIN(pthread_once)(DarwinOnceControl *control, void (*function)(void)) {
  return pthread_once(&control->state, authenticate_callback(function));
}

int DARWIN(pthread_key_create)(unsigned long *key, void (*destructor)(void *)) {
  *key = 0; /* Linux's pthread_key_t covers only the low 32 bits */
  return pthread_key_create((pthread_key_t *)key, authenticate_callback(destructor));
}

int DARWIN(pthread_setname_np)(char *name) { return pthread_setname_np(pthread_self(), name); }

int DARWIN(pthread_threadid_np)(pthread_t thread, uint64_t *thread_id) {
  *thread_id = thread ? thread : pthread_self();
  return 0;
}

static pthread_attr_t *get_thread_attributes(pthread_t thread) {
  static __thread pthread_attr_t attributes;
  pthread_getattr_np(thread, &attributes);
  return &attributes;
}

size_t DARWIN(pthread_get_stacksize_np)(pthread_t thread) {
  size_t stack_size;
  pthread_attr_getstacksize(get_thread_attributes(thread), &stack_size);
  return stack_size;
}

void *DARWIN(pthread_get_stackaddr_np)(pthread_t thread) {
  void *lowest_address;
  size_t stack_size;
  pthread_attr_getstack(get_thread_attributes(thread), &lowest_address, &stack_size);
  return lowest_address + stack_size;
}

sem_t *DARWIN(dispatch_semaphore_create)(long value) {
  sem_t *semaphore = malloc(sizeof *semaphore);
  sem_init(semaphore, 0, value);
  return semaphore;
}

/* A dispatch_time_t is opaque, except that 0 is DISPATCH_TIME_NOW. The host uses CLOCK_MONOTONIC nanoseconds, so
   DISPATCH_TIME_FOREVER is a deadline more than 500 years in the future. */
uint64_t DARWIN(dispatch_time)(uint64_t base_time, int64_t delay) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (base_time ? base_time : now.tv_sec * NANOSECONDS_PER_SECOND + now.tv_nsec) + delay;
}

long DARWIN(dispatch_semaphore_wait)(sem_t *semaphore, uint64_t deadline) {
  const struct timespec linux_deadline = {deadline / NANOSECONDS_PER_SECOND, deadline % NANOSECONDS_PER_SECOND};
  while (sem_clockwait(semaphore, CLOCK_MONOTONIC, &linux_deadline))
    if (errno != EINTR) return 1;
  return 0;
}
