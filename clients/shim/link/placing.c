#include "link/placing.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "link/annex.h"
#include "link/clock.h"
#include "link/interrupt.h"
#include "link/log.h"
#include "link/session.h"
#include "link/survey.h"

#define VISIBLE "CUDA_VISIBLE_DEVICES"
#define GIVEN "GPUQUOTA_JOB_GPUS" /* the job's whole list, as gpuquota wrote it in VISIBLE */

enum { TICK_MS = 100, SILENCE_MS = 60000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct membership membership;
static struct message reply;

static void forget_lock(void) {
    pthread_mutex_init(&lock, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_lock);
}

bool gpus_are_hidden_on_purpose(void) {
    const char *visible = getenv(VISIBLE);
    return visible && (!*visible || strcmp(visible, "-1") == 0);
}

/* Whether to ask. Most processes need not. */

static bool asks_by_variable(void) {
    const char *count = settings_find(settings_environment(), "GPUS");
    return count && count[strspn(count, " \t\r\n")];
}

/* Only a broker reads the config. If it cannot start, joining the job will say why. */
static bool config_may_place(void) {
    static bool has_failed; /* with no GPU it always will, and programs call cuInit again and again */
    char problem[PROBLEM_BYTES];
    struct session session;
    const struct folder *folder = &membership.folder;
    if (!has_failed && folder_is_own(folder) && (!folder_has_listener(folder) || annex_exists(folder))) {
        has_failed = session_open(&session, &membership, true, problem) != REACHED;
        if (!has_failed)
            session_close(&session);
    }
    return folder_has(folder, WIRE_PLACING_NAME);
}

static bool has_a_question(void) {
    const char *given = getenv(GIVEN), *visible = getenv(VISIBLE);
    if (gpus_are_hidden_on_purpose())
        return false;
    if (asks_by_variable())
        return true;
    return given ? !visible || strcmp(given, visible) != 0 : config_may_place();
}

/* The conversation. */

/* Unlike hello_add, for values as long as a list of UUIDs. */
static void add_list(const char *key, const char *value) {
    struct hello *hello = &membership.hello;
    size_t room = sizeof hello->text - hello->length;
    size_t length = value ? (size_t)snprintf(hello->text + hello->length, room, "%s=%s", key, value) : room;
    hello->length += length < room ? length + 1 : 0;
}

static void add_survey(void) {
    struct hello *hello = &membership.hello;
    hello_add(hello, "surveyed", "1");
    char *found = hello->text + hello->length;
    size_t length = survey_run(NULL, found, sizeof hello->text - hello->length);
    hello->length += length;
    if (length && strncmp(found, SURVEY_CARDS, strlen(SURVEY_CARDS)) == 0)
        annex_expect(&membership.folder, found + strlen(SURVEY_CARDS));
}

struct wait {
    struct interrupt_watch interrupt;
    uint64_t allowed_ms;
    bool is_queued;
};

/* NOT_YET after Ctrl-C, or if the broker is stuck. One that makes a job wait says so, and keeps the time. */
static enum arrival await_answer(struct session *session, struct wait *wait) {
    for (uint64_t start_ms = clock_ms(); !interrupt_came(&wait->interrupt);) {
        poll(&(struct pollfd){.fd = session->fd, .events = POLLIN}, 1, TICK_MS);
        enum arrival arrival =
            session_is_intact(session) ? frame_receive(session->fd, &reply, MSG_DONTWAIT) : HUNG_UP;
        if (arrival == HUNG_UP)
            return HUNG_UP;
        if (arrival == ARRIVED) {
            message_discard(&reply);
            if (reply.frame.kind >= KIND_OK && reply.frame.kind <= KIND_REFUSED)
                return ARRIVED;
            log_unless_repeated(reply.text);
            wait->is_queued = true;
        }
        uint64_t waited_ms = clock_ms() - start_ms;
        if (waited_ms >= SILENCE_MS && (!wait->is_queued || waited_ms - SILENCE_MS >= wait->allowed_ms)) {
            log_say("the broker in %s does not answer. See whether it is stopped, and restart it.",
                    membership.folder.path);
            break;
        }
    }
    return NOT_YET;
}

static enum arrival ask(struct wait *wait) {
    struct session session;
    char problem[PROBLEM_BYTES];
    if (session_open(&session, &membership, true, problem) != REACHED)
        return HUNG_UP;
    struct wire_frame request = {.kind = KIND_PLACE, .count = (uint64_t)getpid()};
    frame_send(session.fd, &request, membership.hello.text, membership.hello.length);
    enum arrival arrival = await_answer(&session, wait);
    session_close(&session); /* which is also how it leaves the queue */
    return arrival;
}

/* A broker may die at any moment. A job in the queue, like a running job's new worker, waits for the next. */
static enum arrival ask_any_broker(struct wait *wait) {
    enum arrival arrival = ask(wait);
    for (int tries = 0; arrival == HUNG_UP && tries < 2; tries++)
        arrival = ask(wait);
    if (arrival != HUNG_UP)
        return arrival;
    uint64_t patience_ms = wait->is_queued ? wait->allowed_ms : membership_patience_ms(&membership);
    if (patience_ms)
        log_say("no broker answers in %s. The job waits for one.", membership.folder.path);
    for (uint64_t start_ms = clock_ms(); arrival == HUNG_UP && clock_ms() - start_ms < patience_ms;) {
        clock_sleep(5 * TICK_MS);
        arrival = interrupt_came(&wait->interrupt) ? NOT_YET : ask(wait);
    }
    if (arrival == HUNG_UP && patience_ms)
        log_say("no broker has come, so the job gets no GPU.");
    return arrival == HUNG_UP && patience_ms ? NOT_YET : arrival;
}

/* The answer. */

/* For a new name setenv may free the array that another thread's getenv is reading. This leaves it be. */
static bool set_variable(const char *name, const char *value) {
    if (getenv(name))
        return setenv(name, value, 1) == 0;
    char **old = environ;
    size_t count = 0;
    while (old && old[count])
        count++;
    char **longer = calloc(count + 2, sizeof *longer);
    if (!longer || asprintf(&longer[count], "%s=%s", name, value) < 0) {
        free(longer);
        return false;
    }
    for (size_t index = 0; index < count; index++)
        longer[index] = old[index];
    __atomic_store_n(&environ, longer, __ATOMIC_RELEASE);
    return true;
}

static bool set_lists(const char *given, const char *shown) {
    return set_variable(GIVEN, given) && set_variable(VISIBLE, shown);
}

static bool set_numbers(const char *given, const char *shown) {
    char all[4 * WIRE_MAX_GPUS], part[sizeof all];
    bool is_all = strcmp(given, shown) == 0;
    return survey_run(given, all, sizeof all) && (is_all || survey_run(shown, part, sizeof part)) &&
           set_variable("CUDA_DEVICE_ORDER", "PCI_BUS_ID") && set_lists(all, is_all ? all : part);
}

static enum placement obey(void) {
    if (reply.frame.kind == KIND_DENIED) {
        log_unless_repeated(reply.text);
        return reply.frame.flags & FLAG_CARD_FULL ? NO_ROOM : NOT_PLACEABLE;
    }
    if (reply.frame.kind == KIND_REFUSED && asks_by_variable())
        log_once("GPUQUOTA_GPUS has no effect, as the broker did not take the request.\n"
                 "          If the broker is older than this job's gpuquota, upgrade and restart it.");
    char *shown = reply.text, *given = strsep(&shown, " ");
    if (reply.frame.kind != KIND_OK || !shown)
        return LEFT_AS_IT_WAS;
    if ((reply.frame.flags & FLAG_NUMBERS && set_numbers(given, shown)) || set_lists(given, shown))
        return reply.frame.flags & FLAG_TRANSLATED ? TRANSLATED : PLACED;
    log_say("the job's GPUs cannot be put in " VISIBLE ": %m.");
    return NOT_PLACEABLE;
}

static enum placement settle(void) {
    membership_start(&membership, 0);
    membership.only_connects = true;
    if (!has_a_question())
        return LEFT_AS_IT_WAS;
    if (settings_ranked(environ))
        hello_add(&membership.hello, "ranked", "1");
    add_list("visible", getenv(VISIBLE));
    add_list("given", getenv(GIVEN));
    struct wait wait = {.allowed_ms = settings_wait_ms(settings_find(settings_environment(), "WAIT"))};
    enum arrival arrival = ask_any_broker(&wait);
    if (arrival == ARRIVED && reply.frame.kind == KIND_OK && reply.frame.flags & FLAG_SURVEY) {
        add_survey();
        arrival = ask_any_broker(&wait);
    }
    interrupt_unwatch(&wait.interrupt);
    /* With no broker at all, joining the job fails next, and says why. */
    return arrival == ARRIVED ? obey() : arrival == HUNG_UP ? LEFT_AS_IT_WAS : NO_ROOM;
}

enum placement placing_settle(void) {
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&lock);
    enum placement outcome = settle();
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return outcome;
}
