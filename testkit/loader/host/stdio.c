/* Darwin's stdio. Its headers inline getc and putc, so each stream starts with a Darwin FILE whose buffer is empty.
   The inlined code then calls __srget or __swbuf for every character. */
#include "darwin.h"
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  struct { char *position; int readable_size, writable_size; char unused_fields[136]; } darwin_file;
  FILE *file;
} Stream;

Stream *DARWIN(__stdinp), *DARWIN(__stdoutp), *DARWIN(__stderrp);

/* Returns a new Stream that wraps `file`, or NULL if `file` is NULL. */
static Stream *create_stream(FILE *file) {
  Stream *stream = file ? calloc(1, sizeof *stream) : NULL;
  if (stream) stream->file = file;
  return stream;
}

/* Frees `stream`, and returns the FILE that it wrapped. */
static FILE *release_stream(Stream *stream) {
  FILE *file = stream->file;
  free(stream);
  return file;
}

__attribute__((constructor)) static void create_standard_streams(void) {
  DARWIN(__stdinp) = create_stream(stdin);
  DARWIN(__stdoutp) = create_stream(stdout);
  DARWIN(__stderrp) = create_stream(stderr);
}

Stream *DARWIN(fopen)(char *path, char *mode) { return create_stream(fopen(path, mode)); }
Stream *DARWIN(fdopen)(int descriptor, char *mode) { return create_stream(fdopen(descriptor, mode)); }
Stream *DARWIN(popen)(char *command, char *mode) { return create_stream(popen(command, mode)); }
Stream *DARWIN(tmpfile)(void) { return create_stream(tmpfile()); }
int DARWIN(fclose)(Stream *stream) { return fclose(release_stream(stream)); }
int DARWIN(pclose)(Stream *stream) { return pclose(release_stream(stream)); }
int DARWIN(fflush)(Stream *stream) { return fflush(stream ? stream->file : NULL); }

Stream *DARWIN(freopen)(char *path, char *mode, Stream *stream) {
  return freopen(path, mode, stream->file) ? stream : NULL;
}

/* Defines a function whose only parameter is the stream. */
#define DEFINE_STREAM_FUNCTION(result_type, name) \
  result_type DARWIN(name)(Stream *stream) { return name(stream->file); }
DEFINE_STREAM_FUNCTION(int, feof)
DEFINE_STREAM_FUNCTION(int, ferror)
DEFINE_STREAM_FUNCTION(int, fileno)
DEFINE_STREAM_FUNCTION(int, fgetc)
DEFINE_STREAM_FUNCTION(int, getc)
DEFINE_STREAM_FUNCTION(long, ftell)
DEFINE_STREAM_FUNCTION(long, ftello)
DEFINE_STREAM_FUNCTION(void, rewind)
DEFINE_STREAM_FUNCTION(void, clearerr)
DEFINE_STREAM_FUNCTION(void, flockfile)
DEFINE_STREAM_FUNCTION(void, funlockfile)

int DARWIN(__srget)(Stream *stream) {
  stream->darwin_file.readable_size = 0;
  return getc(stream->file);
}

int DARWIN(__swbuf)(int character, Stream *stream) {
  stream->darwin_file.writable_size = 0;
  return putc(character, stream->file);
}

int DARWIN(ungetc)(int character, Stream *stream) { return ungetc(character, stream->file); }
int DARWIN(fputc)(int character, Stream *stream) { return fputc(character, stream->file); }
int DARWIN(putc)(int character, Stream *stream) { return putc(character, stream->file); }
int DARWIN(fputs)(char *string, Stream *stream) { return fputs(string, stream->file); }
char *DARWIN(fgets)(char *buffer, int size, Stream *stream) { return fgets(buffer, size, stream->file); }
int DARWIN(fseek)(Stream *stream, long offset, int whence) { return fseek(stream->file, offset, whence); }
int DARWIN(fseeko)(Stream *stream, long offset, int whence) { return fseek(stream->file, offset, whence); }
void DARWIN(setbuf)(Stream *stream, char *buffer) { setbuf(stream->file, buffer); }

int DARWIN(setvbuf)(Stream *stream, char *buffer, int mode, size_t size) {
  return setvbuf(stream->file, buffer, mode, size);
}

size_t DARWIN(fread)(void *buffer, size_t element_size, size_t element_count, Stream *stream) {
  return fread(buffer, element_size, element_count, stream->file);
}

size_t DARWIN(fwrite)(void *buffer, size_t element_size, size_t element_count, Stream *stream) {
  return fwrite(buffer, element_size, element_count, stream->file);
}

/* Defines the variadic function `name` and its va_list variant `va_list_name`. Both return `expression`, in which
   `arguments` is a Linux va_list. The remaining macro arguments are the fixed parameters, ending with `format`. */
#define DEFINE_FORMAT_FUNCTIONS(name, va_list_name, expression, ...) \
  int DARWIN(name)(__VA_ARGS__, ...) { \
    DARWIN_VA_START(arguments, format); \
    return expression; \
  } \
  int DARWIN(va_list_name)(__VA_ARGS__, darwin_va_list darwin_arguments) { \
    __auto_type arguments = TO_LINUX_VA_LIST(darwin_arguments); \
    return expression; \
  }
DEFINE_FORMAT_FUNCTIONS(printf, vprintf, vprintf(format, arguments), char *format)
DEFINE_FORMAT_FUNCTIONS(fprintf, vfprintf, vfprintf(stream->file, format, arguments), Stream *stream, char *format)
DEFINE_FORMAT_FUNCTIONS(sprintf, vsprintf, vsprintf(buffer, format, arguments), char *buffer, char *format)
DEFINE_FORMAT_FUNCTIONS(snprintf, vsnprintf, vsnprintf(buffer, size, format, arguments),
                        char *buffer, size_t size, char *format)
DEFINE_FORMAT_FUNCTIONS(asprintf, vasprintf, vasprintf(result, format, arguments), char **result, char *format)
DEFINE_FORMAT_FUNCTIONS(sscanf, vsscanf, vsscanf(input, format, arguments), char *input, char *format)
DEFINE_FORMAT_FUNCTIONS(snprintf_l, vsnprintf_l, vsnprintf(buffer, size, format, arguments),
                        char *buffer, size_t size, void *locale, char *format)
DEFINE_FORMAT_FUNCTIONS(asprintf_l, vasprintf_l, vasprintf(result, format, arguments),
                        char **result, void *locale, char *format)
DEFINE_FORMAT_FUNCTIONS(sscanf_l, vsscanf_l, vsscanf(input, format, arguments), char *input, void *locale, char *format)
DEFINE_FORMAT_FUNCTIONS(__sprintf_chk, __vsprintf_chk,
                        vsnprintf(buffer, capacity > INT32_MAX ? INT32_MAX : capacity, format, arguments),
                        char *buffer, int flag, size_t capacity, char *format)
DEFINE_FORMAT_FUNCTIONS(__snprintf_chk, __vsnprintf_chk, vsnprintf(buffer, size, format, arguments),
                        char *buffer, size_t size, int flag, size_t capacity, char *format)

void DARWIN(__assert_rtn)(char *function, char *file, int line, char *condition) {
  fprintf(stderr, "Assertion failed: (%s), function %s, file %s, line %d.\n", condition, function, file, line);
  abort();
}
