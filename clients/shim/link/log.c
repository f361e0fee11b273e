#include "link/log.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "wire.h"

#define PREFIX "gpuquota: "

static void write_without_sigpipe(const char *text, size_t length) {
    sigset_t pipe_only, before, pending;
    sigemptyset(&pipe_only);
    sigaddset(&pipe_only, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_only, &before);
    sigpending(&pending);
    ssize_t written;
    do
        written = write(STDERR_FILENO, text, length);
    while (written < 0 && errno == EINTR);
    if (written < 0 && errno == EPIPE && !sigismember(&pending, SIGPIPE))
        sigtimedwait(&pipe_only, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void log_say(const char *format, ...) {
    int saved_errno = errno;
    char line[WIRE_MAX_TEXT_BYTES] = PREFIX;
    size_t length = strlen(PREFIX);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + length, sizeof line - length, format, arguments);
    va_end(arguments);
    /* Paths and settings are the user's text, and must not steer a terminal. */
    for (; line[length]; length++)
        if (((unsigned char)line[length] < ' ' && line[length] != '\n') || line[length] == 0x7f)
            line[length] = '?';
    if (line[length - 1] != '\n')
        line[length++] = '\n';
    write_without_sigpipe(line, length);
    errno = saved_errno;
}

void log_unless_repeated(const char *text) {
    static _Atomic uint64_t last_hash;
    if (strncmp(text, PREFIX, strlen(PREFIX)) == 0)
        text += strlen(PREFIX);
    uint64_t hash = 0;
    for (const char *at = text; *at; at++)
        hash = hash * 1099511628211u + (unsigned char)*at;
    if (*text && atomic_exchange(&last_hash, hash) != hash)
        log_say("%s", text);
}
