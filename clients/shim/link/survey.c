#include "link/survey.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link/log.h"
#include "link/settings.h"

static bool leaves_it_uncapped(const char *entry) {
    return strncmp(entry, "LD_AUDIT=", strlen("LD_AUDIT=")) != 0;
}

/* Returns 0 or an errno value. */
static int spawn(char *const *command, char *const *variables, int stdout_fd, pid_t *pid) {
    char **environment = environment_copy(variables, leaves_it_uncapped);
    if (!environment)
        return ENOMEM;
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, stdout_fd, STDOUT_FILENO);
    int error = posix_spawn(pid, command[0], &files, &attributes, command, environment);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    free(environment);
    return error;
}

static size_t read_lines(int fd, char *text, size_t capacity) {
    size_t length = 0;
    for (ssize_t count = 1; length < capacity && (count > 0 || (count < 0 && errno == EINTR));)
        if ((count = read(fd, text + length, capacity - length)) > 0)
            length += (size_t)count;
    if (!length || length == capacity || text[length - 1] != '\n')
        return 0;
    for (size_t at = 0; at < length; at++)
        text[at] = text[at] == '\n' ? '\0' : text[at];
    return length;
}

static size_t run(const char *argument, char *const *variables, char *text, size_t capacity) {
    Dl_info shim;
    char path[PATH_MAX];
    const char *slash = dladdr((void *)run, &shim) ? strrchr(shim.dli_fname, '/') : NULL;
    if (!slash)
        return 0;
    snprintf(path, sizeof path, "%.*s/gpuquota-cards", (int)(slash - shim.dli_fname), shim.dli_fname);
    int ends[2];
    pid_t pid = 0;
    size_t length = 0;
    int error = pipe2(ends, O_CLOEXEC | O_NONBLOCK) == 0 ? 0 : errno;
    if (!error) {
        error = spawn((char *[]){path, (char *)argument, NULL}, variables, ends[1], &pid);
        close(ends[1]);
        /* It ends by its own alarm at the latest. The pipe need not: another thread's fork may have it too. */
        while (!error && waitpid(pid, NULL, 0) < 0 && errno == EINTR)
            continue;
        length = error ? 0 : read_lines(ends[0], text, capacity);
        close(ends[0]);
    }
    errno = error;
    if (error)
        log_once("%s cannot be run (%m), so GPU numbers are read as those of: gpuquota status", path);
    return length;
}

size_t survey_run(const char *argument, char *text, size_t capacity) {
    return run(argument, environ, text, capacity);
}

bool survey_cards(char *const *environment, char *text, size_t capacity) {
    if (!run(NULL, environment, text, capacity) || strncmp(text, SURVEY_CARDS, strlen(SURVEY_CARDS)) != 0)
        return false;
    memmove(text, text + strlen(SURVEY_CARDS), strlen(text) - strlen(SURVEY_CARDS) + 1);
    return true;
}
