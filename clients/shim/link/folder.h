/* The broker's socket folder, chosen and trusted as in quota/folder.py. */
#pragma once
#include <limits.h>
#include <stdbool.h>

enum { PROBLEM_BYTES = 2048 };

struct folder {
    enum { FOLDER_OWN, FOLDER_NAMED, FOLDER_SYSTEM } kind;
    char path[PATH_MAX]; /* absolute, as the program may change its working folder */
    /* For starting a broker later, on a thread that must not read the program's environment. */
    char **environment;
    char *python;
    char variable[sizeof "GPUQUOTA_DIR=" + PATH_MAX];
};

enum reach {
    REACHED,
    NO_BROKER, /* worth another try */
    TURNED_AWAY,
};

/* `folder` must be zeroed, or have been chosen before. */
void folder_choose(struct folder *folder, char *const *settings);

/* Gives a connected socket, or else a message for the user in `problem`. */
enum reach folder_connect(const struct folder *folder, int *socket, char problem[PROBLEM_BYTES]);

/* Whether this user may start a broker there. */
bool folder_is_own(const struct folder *folder);

/* Whether any broker has ever served there. */
bool folder_has_served(const struct folder *folder);

/* Whether the last broker stepped aside for this process to start the next. */
bool folder_is_left_to_us(const struct folder *folder);

/* Starts the user's own broker, and returns when it listens. */
bool folder_start_broker(const struct folder *folder, char problem[PROBLEM_BYTES]);
