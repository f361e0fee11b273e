/* One connection to one broker, from HELLO on. */
#pragma once
#include <sys/types.h>

#include "link/folder.h"
#include "link/frame.h"
#include "link/settings.h"

/* What stays the same from one broker to the next. */
struct membership {
    struct folder folder;
    struct hello hello;
    size_t settings_length; /* of `hello`, without the job's key */
    uint32_t flags;
    bool only_connects; /* the caller says what comes first, in place of HELLO */
};

struct session {
    int fd;
    dev_t device; /* the program may close `fd` and use the number again */
    ino_t inode;
    struct wire_page *page; /* never unmapped, as other threads may be reading it */
    uint64_t wait_ms;
    uint64_t quiet_ms;                             /* UINT64_MAX unless the job may be parked */
    void (*order)(const struct wire_frame *frame); /* takes a PARK that comes during session_ask */
    bool has_refused_probe;
};

/* The id for a message that gets no reply from a broker that knows it. session_ask notes a refusal. */
#define SESSION_PROBE_ID UINT32_MAX

/* Reads the environment. The caller may add to `hello` before the first session. */
void membership_start(struct membership *membership, uint32_t flags);

/* How long to wait for a broker that is not there. A new job fails, but a running job's new worker waits. */
uint64_t membership_patience_ms(const struct membership *membership);

/* Joins the job. With `may_start`, starts the user's own broker if none is there. */
enum reach session_open(struct session *session, struct membership *membership, bool may_start,
                        char problem[PROBLEM_BYTES]);

/* Sends a request and waits for its reply. Only while no other thread reads the session. */
bool session_ask(struct session *session, const struct wire_frame *request, struct message *reply);

/* Whether the descriptor is still this session's. */
bool session_is_intact(const struct session *session);

void session_close(struct session *session);
