/* The process's standing connection to the broker, whichever broker that is.
 *
 * A service thread reads the socket, hands replies to the threads that wait for them, and finds the next
 * broker when this one dies. It never calls the driver, so nothing can keep a reply from its caller. */
#pragma once
#include "link/session.h"

/* They run on the service thread, except that `greeted` runs on the joining one for the first session. */
struct link_handlers {
    /* Before anything else is sent on a session. */
    void (*greeted)(struct session *session);
    /* Tells a new session what the process holds, with session_ask. False if the session broke. */
    bool (*resume)(struct session *session);
    /* A TRIM or a PRESSURE. Must not block. */
    void (*demand)(const struct wire_frame *frame);
    /* A PARK. Must not block. */
    void (*order)(const struct wire_frame *frame);
    /* From now on link_tell reaches this session, or with NULL none. */
    void (*connected)(const struct session *session);
};

/* Joins the job, or tells the user why not. One thread at a time, until it has succeeded.
 * `uuids` are those of the process's GPUs, with commas between. */
bool link_join(const struct link_handlers *handlers, int gpu_count, const char *uuids);

/* The credit page of the latest session. */
struct wire_page *link_page(void);

/* How a request takes the absence of a broker. The last two start the user's own, say why they wait, and
 * end on Ctrl-C. */
enum need {
    NEED_NOT,     /* there is another way: send if possible, but fail at once and silently */
    NEED_BRIEFLY, /* nobody has promised this: wait a few seconds */
    NEED_FULLY,   /* wait as long as GPUQUOTA_WAIT allows */
};

/* Sends a request and replaces it with the reply, whose text has gone to stderr unless the request was QUIET.
 * True for an OK. With no reply the kind is 0. `fd` may be NULL; else it gets the OK's descriptor, or -1.
 * Keeps errno. */
bool link_ask(struct wire_frame *frame, int *fd, enum need need);

/* Sends what gets no reply, if a broker is there. */
void link_tell(const struct wire_frame *frame);
bool link_tell_text(const struct wire_frame *frame, const char *text);

/* While a call waits for its parked job: starts the user's own broker if none is there, or says why not. */
void link_need(bool is_needed);

/* False while the broker is known to be gone or silent. */
bool link_is_answering(void);

/* In a forked child: closes the parent's socket, which would hide the parent's death. */
void link_forget(void);
