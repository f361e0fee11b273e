/* The broker's socket folder, chosen and trusted as in quota/folder.py. */
#pragma once
#include <limits.h>
#include <stdbool.h>

#include "link/uuid.h"
#include "wire.h"

enum { PROBLEM_BYTES = 2048, CARD_LIST_BYTES = WIRE_MAX_GPUS * UUID_TEXT_BYTES };

struct folder {
    enum { FOLDER_OWN, FOLDER_NAMED, FOLDER_SYSTEM } kind;
    char main[PATH_MAX]; /* absolute, as the program may change its working folder */
    char path[PATH_MAX]; /* the same, or its annex */
    char cards[CARD_LIST_BYTES]; /* some that the process can open, or after a survey all */
    bool is_surveyed;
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

/* Only its kind and path, for a caller that starts no broker. */
void folder_choose_path(struct folder *folder, char *const *settings);

bool folder_has(const struct folder *folder, const char *name);

/* Gives a connected socket, or else a message for the user in `problem`. */
enum reach folder_connect(const struct folder *folder, int *socket, char problem[PROBLEM_BYTES]);

/* Whether a broker listens there. It makes no connection and takes no lock. */
bool folder_has_listener(const struct folder *folder);

/* Whether this user may start a broker there. */
bool folder_is_own(const struct folder *folder);

/* Whether any broker has ever served there. */
bool folder_has_served(const struct folder *folder);

/* Whether the last broker stepped aside for this process to start the next. */
bool folder_is_left_to_us(const struct folder *folder);

/* Starts the user's own broker, and returns when it listens. */
bool folder_start_broker(const struct folder *folder, char problem[PROBLEM_BYTES]);
