/* The file and memory system calls whose flags or structures differ between Darwin and Linux. */
#include "darwin.h"
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

int DARWIN(open)(char *path, int darwin_flags, ...) {
  const struct { int darwin_flag, linux_flag; } flag_map[] = {
      {0x1, O_WRONLY},  {0x2, O_RDWR},    {0x4, O_NONBLOCK}, {0x8, O_APPEND},         {0x100, O_NOFOLLOW},
      {0x200, O_CREAT}, {0x400, O_TRUNC}, {0x800, O_EXCL},   {0x100000, O_DIRECTORY}, {0x1000000, O_CLOEXEC}};
  int linux_flags = 0;
  for (unsigned i = 0; i < ARRAY_LENGTH(flag_map); i++)
    if (darwin_flags & flag_map[i].darwin_flag) linux_flags |= flag_map[i].linux_flag;
  DARWIN_VA_START(arguments, darwin_flags);
  return open(path, linux_flags, linux_flags & O_CREAT ? va_arg(arguments, int) : 0);
}

struct darwin_flock { off_t start, length; pid_t pid; short type, whence; };

/* Executes the Linux record locking `command` with a Darwin `lock`, which F_GETLK updates. */
static int execute_lock_command(int descriptor, int command, struct darwin_flock *lock) {
  enum { DARWIN_F_RDLCK = 1, DARWIN_F_UNLCK, DARWIN_F_WRLCK };
  const short linux_types[] = {[DARWIN_F_RDLCK] = F_RDLCK, [DARWIN_F_UNLCK] = F_UNLCK, [DARWIN_F_WRLCK] = F_WRLCK};
  struct flock linux_lock = {linux_types[lock->type], lock->whence, lock->start, lock->length};
  int result = fcntl(descriptor, command, &linux_lock);
  if (command == F_GETLK) {
    short type = linux_lock.l_type == F_RDLCK   ? DARWIN_F_RDLCK
                 : linux_lock.l_type == F_WRLCK ? DARWIN_F_WRLCK
                                                : DARWIN_F_UNLCK;
    *lock = (struct darwin_flock){linux_lock.l_start, linux_lock.l_len, linux_lock.l_pid, type, linux_lock.l_whence};
  }
  return result;
}

int DARWIN(fcntl)(int descriptor, int command, ...) {
  enum { DARWIN_F_GETLK = 7, DARWIN_F_SETLK, DARWIN_F_SETLKW, DARWIN_F_FULLFSYNC = 51 };
  DARWIN_VA_START(arguments, command);
  switch (command) {
  case F_GETFD:
  case F_SETFD: return fcntl(descriptor, command, va_arg(arguments, int));
  case DARWIN_F_GETLK: return execute_lock_command(descriptor, F_GETLK, va_arg(arguments, void *));
  case DARWIN_F_SETLK: return execute_lock_command(descriptor, F_SETLK, va_arg(arguments, void *));
  case DARWIN_F_SETLKW: return execute_lock_command(descriptor, F_SETLKW, va_arg(arguments, void *));
  case DARWIN_F_FULLFSYNC: return fsync(descriptor);
  default:
    errno = EINVAL;
    return -1;
  }
}

struct darwin_stat {
  int32_t device;
  uint16_t mode, link_count;
  uint64_t inode;
  uint32_t uid, gid;
  int32_t special_device;
  struct timespec access_time, modification_time, change_time, birth_time;
  int64_t size, block_count;
  int32_t block_size;
};

static struct darwin_stat convert_stat(const struct stat *status) {
  return (struct darwin_stat){status->st_dev,  status->st_mode, status->st_nlink, status->st_ino,  status->st_uid,
                              status->st_gid,  status->st_rdev, status->st_atim,  status->st_mtim, status->st_ctim,
                              status->st_ctim, status->st_size, status->st_blocks, status->st_blksize};
}

#define DEFINE_STAT_FUNCTION(name, file_type) \
  int DARWIN(name)(file_type file, struct darwin_stat *result) { \
    struct stat status; \
    if (name(file, &status)) return -1; \
    *result = convert_stat(&status); \
    return 0; \
  }
DEFINE_STAT_FUNCTION(stat, char *)
DEFINE_STAT_FUNCTION(lstat, char *)
DEFINE_STAT_FUNCTION(fstat, int)

/* Reports a file system with an empty type name and no flags. SQLite reads no other field. */
int DARWIN(fstatfs)(int descriptor, void *result) {
  enum { DARWIN_STATFS_SIZE = 2168 };
  memset(result, 0, DARWIN_STATFS_SIZE);
  return 0;
}

void *DARWIN(mmap)(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
  enum { DARWIN_MAP_ANON = 0x1000, COMMON_FLAGS = MAP_SHARED | MAP_PRIVATE | MAP_FIXED };
  int linux_flags = (flags & COMMON_FLAGS) | (flags & DARWIN_MAP_ANON ? MAP_ANONYMOUS : 0);
  return mmap(address, size, protection, linux_flags, descriptor, offset);
}

long DARWIN(sysconf)(int name) {
  enum { DARWIN_SC_PAGESIZE = 29, DARWIN_SC_NPROCESSORS_ONLN = 58 };
  return sysconf(name == DARWIN_SC_PAGESIZE           ? _SC_PAGESIZE
                 : name == DARWIN_SC_NPROCESSORS_ONLN ? _SC_NPROCESSORS_ONLN
                                                      : -1);
}
