/* Runs `python -m gpuquota.broker --detach`, which cuts the broker loose from the job. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link/clock.h"
#include "link/folder.h"

enum { START_PATIENCE_MS = 90000, LOOK_MS = 100 };

/* Returns 0 or an errno value. */
static int spawn(const struct folder *folder, int stderr_fd, pid_t *pid) {
    char *cards = folder->is_surveyed && *folder->cards ? (char *)folder->cards : NULL;
    char *const command[] = {folder->python, "-P", "-m", "gpuquota.broker", "--detach", cards, NULL};
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, stderr_fd, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    int error = posix_spawn(pid, folder->python, &files, &attributes, command, folder->environment);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return error;
}

/* Keeps the start of what the child says, until it ends. The program may reap it first, or ignore SIGCHLD,
 * so the status can be lost: then a child that said nothing has succeeded. */
static bool await(pid_t pid, int reader, char *said) {
    size_t length = 0;
    int status = 0;
    bool ended = false, at_end_of_pipe = false;
    pid_t reaped = 0;
    for (uint64_t end_ms = clock_ms() + START_PATIENCE_MS; !ended;) {
        if (clock_ms() >= end_ms)
            kill(pid, SIGKILL);
        if (at_end_of_pipe)
            clock_sleep(1);
        else
            poll(&(struct pollfd){.fd = reader, .events = POLLIN}, 1, LOOK_MS);
        ended = (reaped = waitpid(pid, &status, WNOHANG)) != 0;
        char part[512];
        ssize_t count;
        while ((count = read(reader, part, sizeof part)) > 0)
            for (ssize_t at = 0; at < count && length < PROBLEM_BYTES - 1; at++)
                said[length++] = part[at];
        at_end_of_pipe = count == 0;
    }
    said[length] = '\0';
    return reaped == pid ? status == 0 : length == 0;
}

bool folder_start_broker(const struct folder *folder, char problem[PROBLEM_BYTES]) {
    if (!folder->python || !folder->environment)
        return false; /* `problem` already says that none is running, and how to start one */
    int ends[2];
    pid_t pid = 0;
    int error = pipe2(ends, O_CLOEXEC | O_NONBLOCK) == 0 ? 0 : errno;
    bool started = false;
    if (!error) {
        error = spawn(folder, ends[1], &pid);
        close(ends[1]);
        started = !error && await(pid, ends[0], problem);
        close(ends[0]);
    }
    errno = error;
    if (error)
        snprintf(problem, PROBLEM_BYTES, "a broker could not be started with %.1024s: %m.", folder->python);
    else if (!started && !problem[0])
        snprintf(problem, PROBLEM_BYTES, "a broker could not be started. See why with: gpuquota serve");
    return started;
}
