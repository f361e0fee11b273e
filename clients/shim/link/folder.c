#include "link/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "link/settings.h"

#define SYSTEM_FOLDER "/run/gpuquota"
#define SYSTEM_CONFIG "/etc/gpuquota/config.toml"
#define OWN_FOLDER_PREFIX "/tmp/gpuquota-"
#define LOCK_NAME "broker.lock"
#define SUCCESSOR_NAME "successor"

/* A blocked read looks up this often, to notice that the program has closed the descriptor. */
enum { SOCKET_TIMEOUT_SECONDS = 5 };

/* What caps the job, or hides GPUs from it, must not reach a broker. */
static bool suits_a_broker(const char *entry) {
    static const char *const dropped[] = {"GPUQUOTA_LIMIT=", "GPUQUOTA_ALLOCATOR=",   "GPUQUOTA_JOB",
                                          "GPUQUOTA_DIR=",   "CUDA_VISIBLE_DEVICES=", "LD_AUDIT="};
    for (size_t index = 0; index < sizeof dropped / sizeof *dropped; index++)
        if (strncmp(entry, dropped[index], strlen(dropped[index])) == 0)
            return false;
    return true;
}

void folder_choose_path(struct folder *folder, char *const *settings) {
    const char *named = settings_find(settings, "DIR");
    if (named && *named) {
        if (named[0] == '/' || !getcwd(folder->path, sizeof folder->path))
            folder->path[0] = '\0';
        size_t length = strlen(folder->path);
        snprintf(folder->path + length, sizeof folder->path - length, "%s%s", length ? "/" : "", named);
        for (length = strlen(folder->path); length > 1 && folder->path[length - 1] == '/';)
            folder->path[--length] = '\0';
        folder->kind = strcmp(folder->path, SYSTEM_FOLDER) == 0 ? FOLDER_SYSTEM : FOLDER_NAMED;
    } else if (access(SYSTEM_FOLDER, F_OK) == 0 || access(SYSTEM_CONFIG, F_OK) == 0) {
        strcpy(folder->path, SYSTEM_FOLDER);
        folder->kind = FOLDER_SYSTEM;
    } else {
        snprintf(folder->path, sizeof folder->path, OWN_FOLDER_PREFIX "%u", (unsigned)geteuid());
        folder->kind = FOLDER_OWN;
    }
}

void folder_choose(struct folder *folder, char *const *settings) {
    folder_choose_path(folder, settings);
    strcpy(folder->main, folder->path);
    const char *python = settings_find(settings, "PYTHON");
    free(folder->python);
    folder->python = python && *python ? strdup(python) : NULL;
    free(folder->environment);
    folder->environment = environment_copy(environ, suits_a_broker);
    if (folder->environment && folder->kind == FOLDER_NAMED) {
        char **end = folder->environment;
        while (*end)
            end++;
        snprintf(folder->variable, sizeof folder->variable, "GPUQUOTA_DIR=%s", folder->path);
        *end = folder->variable;
    }
}

bool folder_is_own(const struct folder *folder) {
    struct stat found;
    if (folder->kind != FOLDER_NAMED)
        return folder->kind == FOLDER_OWN;
    return stat(folder->path, &found) == 0 && S_ISDIR(found.st_mode) && found.st_uid == geteuid();
}

bool folder_has(const struct folder *folder, const char *name) {
    char path[sizeof folder->path + NAME_MAX];
    snprintf(path, sizeof path, "%s/%s", folder->path, name);
    return access(path, F_OK) == 0;
}

bool folder_has_served(const struct folder *folder) {
    return folder_has(folder, LOCK_NAME);
}

bool folder_is_left_to_us(const struct folder *folder) {
    char path[sizeof folder->path + sizeof SUCCESSOR_NAME], pid[24] = {0};
    snprintf(path, sizeof path, "%s/" SUCCESSOR_NAME, folder->path);
    return readlink(path, pid, sizeof pid - 1) > 0 && atoi(pid) == getpid();
}

/* A program that has closed stdout would otherwise print into the socket. */
static int open_socket(void) {
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd >= 0 && fd <= STDERR_FILENO) {
        int low = fd;
        fd = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(low);
    }
    struct timeval timeout = {.tv_sec = SOCKET_TIMEOUT_SECONDS};
    if (fd >= 0) {
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    }
    return fd;
}

/* Returns 0 or an errno value. */
static int connect_in(const char *path, int fd) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int handle = -1, error;
    if (strlen(path) + sizeof "/" WIRE_SOCKET_NAME <= sizeof address.sun_path)
        strcpy(stpcpy(address.sun_path, path), "/" WIRE_SOCKET_NAME);
    else if ((handle = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC)) >= 0)
        snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" WIRE_SOCKET_NAME, handle);
    else
        return errno;
    do
        error = connect(fd, (struct sockaddr *)&address, sizeof address) == 0 ? 0 : errno;
    while (error == EINTR);
    if (handle >= 0)
        close(handle);
    return error;
}

/* The wrong type is refused in one way by a live socket, and in another by a dead one's file. */
bool folder_has_listener(const struct folder *folder) {
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool listens = fd >= 0 && connect_in(folder->path, fd) == EPROTOTYPE;
    if (fd >= 0)
        close(fd);
    return listens;
}

#define EXPLAIN(reach, ...) (snprintf(problem, PROBLEM_BYTES, __VA_ARGS__), reach)
#define PATH "%.1024s"

static enum reach explain(const struct folder *folder, int error, char *problem) {
    struct stat found;
    if (error == EACCES || error == EPERM)
        return EXPLAIN(TURNED_AWAY,
                       "you may not use the broker in " PATH ".\n"
                       "          Ask its owner to let you in, with: gpuquota serve --group",
                       folder->path);
    if (folder->kind == FOLDER_NAMED && (stat(folder->path, &found) != 0 || !S_ISDIR(found.st_mode)))
        return EXPLAIN(NO_BROKER,
                       "no broker can be reached: GPUQUOTA_DIR names " PATH ", which is not a folder.",
                       folder->path);
    if (error == ENOENT || error == ECONNREFUSED)
        return EXPLAIN(NO_BROKER, "no broker is running in " PATH ".\n          %s with: gpuquota serve",
                       folder->path, folder_is_own(folder) ? "Start one" : "Ask its owner to start one");
    errno = error;
    return EXPLAIN(NO_BROKER, "the broker in " PATH " cannot be reached: %m.", folder->path);
}

/* Anyone can make a name in /tmp first, and would then be this user's broker. */
static bool is_usurped(const struct folder *folder) {
    struct stat found;
    return folder->kind == FOLDER_OWN && lstat(folder->path, &found) == 0 &&
           (!S_ISDIR(found.st_mode) || found.st_uid != geteuid());
}

enum reach folder_connect(const struct folder *folder, int *socket, char problem[PROBLEM_BYTES]) {
    int fd = open_socket();
    int error = fd < 0 ? errno : connect_in(folder->path, fd);
    /* Looked at afterwards, or the folder could be made in between. */
    bool usurped = is_usurped(folder);
    if (!error && !usurped) {
        *socket = fd;
        return REACHED;
    }
    if (fd >= 0)
        close(fd);
    if (usurped)
        return EXPLAIN(TURNED_AWAY,
                       PATH " should be your own folder, but is another user's or no folder at all.\n"
                            "          Have it removed, or name another with GPUQUOTA_DIR.",
                       folder->path);
    return explain(folder, error, problem);
}
