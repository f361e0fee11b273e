#include "link/observer.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "link/annex.h"
#include "link/log.h"
#include "link/session.h"

struct sighting {
    uint8_t uuid[16];
    struct wire_page *page; /* an earlier broker's, until the next one has been asked */
    struct wire_row *row;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct membership membership;
static struct session session = {.fd = -1};
static char job[128];
static bool joined;
static struct sighting sightings[WIRE_MAX_GPUS];
static unsigned sighting_count;

static void forget(void) {
    session_close(&session);
    joined = false;
    sighting_count = 0;
}

static void forget_in_child(void) {
    pthread_mutex_init(&lock, NULL);
    forget();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* Nobody reads the socket between calls, so this is where a broker's death shows. */
static bool broker_is_there(void) {
    struct message message;
    enum arrival arrival = HUNG_UP;
    while (session_is_intact(&session) &&
           (arrival = frame_receive(session.fd, &message, MSG_DONTWAIT)) == ARRIVED)
        message_discard(&message);
    return arrival == NOT_YET;
}

static bool connect_to_broker(bool needed) {
    if (broker_is_there())
        return true;
    session_close(&session);
    if (!joined)
        membership_start(&membership, FLAG_OBSERVER);
    char problem[PROBLEM_BYTES];
    if (session_open(&session, &membership, needed, problem) == REACHED)
        return joined = true;
    if (needed)
        log_unless_repeated(problem);
    return false;
}

static void expect_card(const uint8_t uuid[16]) {
    char text[UUID_TEXT_BYTES];
    uuid_spell(uuid, text);
    if (!annex_expect(&membership.folder, text))
        session_close(&session);
}

static struct wire_row *ask_for_row(const uint8_t uuid[16]) {
    struct wire_frame request = {.kind = KIND_OPEN, .id = 1};
    struct message reply;
    memcpy(request.gpu, uuid, sizeof request.gpu);
    if (!session_ask(&session, &request, &reply)) {
        session_close(&session);
        log_unless_repeated("the broker went away before it gave this job's share of the GPU.");
        return NULL;
    }
    message_discard(&reply);
    log_unless_repeated(reply.text);
    bool given = reply.frame.kind == KIND_OK && reply.frame.row < WIRE_MAX_ROWS;
    return given ? &session.page->rows[reply.frame.row] : NULL;
}

static struct sighting *look(const uint8_t uuid[16]) {
    /* gpuquota.limit() makes a new job of a running process. */
    const char *token = settings_find(settings_environment(), "JOB");
    if (strncmp(job, token ? token : "", sizeof job - 1) != 0) {
        snprintf(job, sizeof job, "%s", token ? token : "");
        forget();
    }
    struct sighting *known = NULL;
    for (unsigned index = 0; index < sighting_count; index++)
        if (memcmp(sightings[index].uuid, uuid, 16) == 0)
            known = &sightings[index];
    if (!known)
        expect_card(uuid);
    if (!connect_to_broker(!known) || (known && known->page == session.page))
        return known;
    struct wire_row *row = ask_for_row(uuid);
    if (!row || (!known && sighting_count == WIRE_MAX_GPUS))
        return known;
    known = known ? known : &sightings[sighting_count++];
    *known = (struct sighting){.page = session.page, .row = row};
    memcpy(known->uuid, uuid, 16);
    return known;
}

bool observer_find(const uint8_t uuid[16], struct wire_page **page, struct wire_row **row) {
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&lock);
    struct sighting *sighting = look(uuid);
    if (sighting) {
        *page = sighting->page;
        *row = sighting->row;
    }
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return sighting != NULL;
}
