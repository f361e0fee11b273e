#include "link/link.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "link/annex.h"
#include "link/clock.h"
#include "link/interrupt.h"
#include "link/log.h"
#include "link/thread.h"

enum {
    TICK_MS = 100,           /* how often a waiting thread looks at the clock and for Ctrl-C */
    FIRST_RETRY_MS = 20,     /* between tries to find a broker, doubling */
    LAST_RETRY_MS = 500,     /* so a new broker knows every job within this time */
    REFUSED_RETRY_MS = 5000, /* after a refusal, or a broker that would not start */
    BRIEF_WAIT_MS = 5000,    /* NEED_BRIEFLY */
    SILENCE_MS = 20000,      /* a broker that says nothing for this long is taken to be stuck */
};

struct request {
    struct request *next;
    struct wire_frame *frame;
    enum need need;
    uint32_t id;
    unsigned sent_on; /* the number of a session, or 0 */
    bool answered;
    int fd;
    /* Since when it has had no broker, or no word from the one it was sent to. */
    uint64_t since_ms;
    unsigned since_heard, since_failures;
    bool explained;
};

static struct {
    pthread_mutex_t lock;
    struct session session;
    unsigned session_number; /* 0 while there is none */
    unsigned sessions;
    uintptr_t reader; /* the service thread that is in charge */
    struct request *requests;
    uint32_t last_id;
    unsigned heard;        /* messages so far */
    unsigned failures;     /* of tries to reconnect that did all they could for the waiting requests */
    enum reach last_reach; /* of the latest try */
    char problem[PROBLEM_BYTES];
    bool silent;
    bool is_needed, need_is_explained; /* see link_need */
    _Atomic uint32_t news; /* a futex, moved on each change that a thread may be waiting for */
} state = {.lock = PTHREAD_MUTEX_INITIALIZER, .session.fd = -1};

static struct membership membership;
static const struct link_handlers *handlers;

/* All that follows, down to the public functions, is entered with the lock held. */

static void announce(void) {
    state.news++;
    syscall(SYS_futex, &state.news, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void await_news(uint64_t ms) {
    uint32_t seen = state.news;
    struct timespec timeout = clock_timespec(ms);
    pthread_mutex_unlock(&state.lock);
    syscall(SYS_futex, &state.news, FUTEX_WAIT_PRIVATE, seen, &timeout, NULL, 0);
    pthread_mutex_lock(&state.lock);
}

static void begin_session(const struct session *session) {
    state.session = *session;
    state.session_number = ++state.sessions;
    state.last_reach = REACHED;
    state.silent = state.need_is_explained = false;
    announce();
}

static void *serve(void *reader);

/* The service thread notices, and reconnects. But if the program has closed the descriptor, nothing can
 * wake that thread: it ends at its next timeout, and another takes its place. */
static void break_session(void) {
    state.session_number = 0;
    if (session_is_intact(&state.session))
        shutdown(state.session.fd, SHUT_RDWR);
    else if (thread_start(serve, (void *)(state.reader + 1))) {
        state.reader++;
        state.session.fd = -1;
    }
}

static bool send_text(const struct wire_frame *frame, const char *text) {
    if (!state.session_number)
        return false;
    if (session_is_intact(&state.session) && frame_send(state.session.fd, frame, text, strlen(text)))
        return true;
    break_session();
    return false;
}

static bool send_frame(const struct wire_frame *frame) {
    return send_text(frame, "");
}

static void deliver(struct message *reply) {
    for (struct request *request = state.requests; request; request = request->next)
        if (request->id == reply->frame.id && !request->answered) {
            *request->frame = reply->frame;
            request->fd = reply->fd;
            request->answered = true;
            announce();
            return;
        }
    /* Its caller gave up. */
    if (reply->fd >= 0 && reply->frame.slab) {
        message_discard(reply);
        struct wire_frame unwanted = {.kind = KIND_RETURN, .slab = reply->frame.slab};
        memcpy(unwanted.gpu, reply->frame.gpu, sizeof unwanted.gpu);
        send_frame(&unwanted);
    }
    message_discard(reply);
}

/* Takes the lock itself: text is written without it, as stderr may block. */
static bool answers_quiet_request(const struct wire_frame *reply) {
    pthread_mutex_lock(&state.lock);
    struct request *request = state.requests;
    while (request && (request->id != reply->id || request->answered))
        request = request->next;
    bool is_quiet = request && request->frame->flags & FLAG_QUIET;
    pthread_mutex_unlock(&state.lock);
    return is_quiet;
}

static void tell_handlers(const struct session *session) {
    pthread_mutex_unlock(&state.lock);
    handlers->connected(session);
    pthread_mutex_lock(&state.lock);
}

static void read_session(uintptr_t reader) {
    struct session session = state.session;
    struct message message;
    tell_handlers(&session);
    for (;;) {
        pthread_mutex_unlock(&state.lock);
        enum arrival arrival = session_is_intact(&session) ? frame_receive(session.fd, &message, 0) : HUNG_UP;
        uint16_t kind = arrival == ARRIVED ? message.frame.kind : 0;
        if (kind == KIND_TRIM || kind == KIND_PRESSURE)
            handlers->demand(&message.frame);
        else if (kind == KIND_PARK)
            handlers->order(&message.frame);
        else if (kind && message.text[0] && !answers_quiet_request(&message.frame))
            log_unless_repeated(message.text);
        pthread_mutex_lock(&state.lock);
        if (kind >= KIND_OK && kind <= KIND_REFUSED)
            deliver(&message);
        else
            message_discard(&message);
        if (reader != state.reader)
            return;
        if (arrival == HUNG_UP)
            break;
        if (arrival == ARRIVED) {
            state.heard++;
            state.silent = false;
        }
    }
    state.session_number = 0;
    session_close(&state.session);
    announce();
}

static bool broker_is_needed(void) {
    for (struct request *request = state.requests; request; request = request->next)
        if (request->need != NEED_NOT)
            return true;
    return state.is_needed;
}

static bool resume(struct session *session) {
    session->order = handlers->order;
    handlers->greeted(session);
    return handlers->resume(session);
}

static enum reach try_to_resume(bool may_start) {
    struct session session;
    char problem[PROBLEM_BYTES];
    bool explains = state.is_needed && !state.need_is_explained;
    state.need_is_explained = state.is_needed;
    pthread_mutex_unlock(&state.lock);
    handlers->connected(NULL);
    enum reach reach = session_open(&session, &membership, may_start, problem);
    if (reach == REACHED && !resume(&session)) {
        session_close(&session);
        strcpy(problem, "the new broker went away again.");
        reach = NO_BROKER;
    }
    if (reach == TURNED_AWAY)
        log_unless_repeated(problem);
    else if (reach == NO_BROKER && explains)
        log_say("%s\n          The job is parked, and waits for a broker to wake it.", problem);
    pthread_mutex_lock(&state.lock);
    state.last_reach = reach;
    if (reach == REACHED)
        begin_session(&session);
    else
        memcpy(state.problem, problem, sizeof problem);
    return reach;
}

static void reconnect(void) {
    uint64_t pause_ms = FIRST_RETRY_MS, next_start_ms = 0;
    for (;;) {
        bool needed = broker_is_needed(), may_start = needed && clock_ms() >= next_start_ms;
        enum reach reach = try_to_resume(may_start);
        if (reach == REACHED)
            return;
        if (may_start)
            next_start_ms = clock_ms() + REFUSED_RETRY_MS;
        state.failures += needed;
        announce();
        if (needed || !broker_is_needed())
            await_news(reach == TURNED_AWAY ? REFUSED_RETRY_MS : pause_ms);
        pause_ms = 2 * pause_ms < LAST_RETRY_MS ? 2 * pause_ms : LAST_RETRY_MS;
    }
}

static void *serve(void *reader) {
    pthread_setname_np(pthread_self(), "gpuquota-link");
    pthread_mutex_lock(&state.lock);
    while ((uintptr_t)reader == state.reader) {
        if (state.session.fd >= 0)
            read_session((uintptr_t)reader);
        else
            reconnect();
    }
    pthread_mutex_unlock(&state.lock);
    return NULL;
}

static void restart_clock(struct request *request, unsigned session_number) {
    request->sent_on = session_number;
    request->since_ms = clock_ms();
    request->since_heard = state.heard;
    request->since_failures = state.failures;
}

static void say_waiting(const char *problem, uint64_t wait_ms) {
    char bound[64] = "for as long as it takes (GPUQUOTA_WAIT sets a bound)";
    if (wait_ms != WIRE_FOREVER)
        snprintf(bound, sizeof bound, "for up to %g s", (double)wait_ms / 1000);
    if (wait_ms)
        log_say("%s\n          The job waits for a broker %s.", problem, bound);
}

static void say_given_up(const char *problem) {
    char text[PROBLEM_BYTES + 64];
    snprintf(text, sizeof text, "%s\n          Without a broker the job gets no more memory.", problem);
    log_unless_repeated(text);
}

/* Whether to go on waiting, `waited_ms` into a time with no working broker. */
static bool bear_with(struct request *request, const char *problem, uint64_t waited_ms) {
    uint64_t wait_ms = state.session.wait_ms;
    if (request->need == NEED_BRIEFLY && wait_ms > BRIEF_WAIT_MS)
        wait_ms = BRIEF_WAIT_MS;
    if (waited_ms >= wait_ms)
        say_given_up(problem);
    else if (!request->explained)
        say_waiting(problem, wait_ms);
    request->explained = true;
    return waited_ms < wait_ms;
}

static bool is_worth_waiting(struct request *request) {
    uint64_t waited_ms = clock_ms() - request->since_ms;
    if (request->need == NEED_NOT) {
        state.silent |= waited_ms >= SILENCE_MS;
        return !state.silent && state.last_reach == REACHED;
    }
    if (!state.session_number) {
        if (state.failures == request->since_failures) /* the first try, which may start one, goes on */
            return true;
        return state.last_reach == NO_BROKER && bear_with(request, state.problem, waited_ms);
    }
    /* A broker that makes a job wait says so, and keeps the time itself. */
    bool has_spoken = state.heard != request->since_heard;
    if (waited_ms < SILENCE_MS || (has_spoken && waited_ms - SILENCE_MS < state.session.wait_ms))
        return true;
    state.silent = true;
    return bear_with(request, "the broker does not answer. See whether it is stopped, and restart it.",
                     waited_ms - SILENCE_MS);
}

static void pursue(struct request *request) {
    struct wire_frame frame = *request->frame;
    struct interrupt_watch watch = {0};
    frame.id = request->id;
    restart_clock(request, 0);
    bool may_queue = frame.kind == KIND_CONTEXT || frame.kind == KIND_AWAIT;
    if (may_queue)
        interrupt_came(&watch); /* from before the broker can say that it waits */
    if (!state.session_number && request->need != NEED_NOT)
        announce(); /* the service thread may have a broker to start */
    for (uint64_t start_ms = clock_ms(); !request->answered;) {
        /* Most requests are over too soon to be worth watching for Ctrl-C. */
        bool is_long = may_queue || clock_ms() - start_ms >= TICK_MS;
        if (request->sent_on != state.session_number)
            restart_clock(request, send_frame(&frame) ? state.session_number : 0);
        if (!is_worth_waiting(request) || (is_long && request->need != NEED_NOT && interrupt_came(&watch))) {
            /* Hanging up is how a process leaves the queue. */
            if (request->need != NEED_NOT && request->sent_on)
                break_session();
            break;
        }
        await_news(TICK_MS);
    }
    interrupt_unwatch(&watch);
}

/* The public functions. */

bool link_ask(struct wire_frame *frame, int *fd, enum need need) {
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&state.lock);
    state.last_id += state.last_id == UINT32_MAX ? 2 : 1; /* 0 is for what awaits no reply */
    struct request request = {state.requests, frame, need, state.last_id, .fd = -1};
    state.requests = &request;
    pursue(&request);
    struct request **place = &state.requests;
    while (*place != &request)
        place = &(*place)->next;
    *place = request.next;
    pthread_mutex_unlock(&state.lock);

    if (!request.answered)
        frame->kind = 0;
    if (request.fd >= 0 && (!fd || frame->kind != KIND_OK)) {
        close(request.fd);
        request.fd = -1;
    }
    if (fd)
        *fd = request.fd;
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return frame->kind == KIND_OK;
}

bool link_tell_text(const struct wire_frame *frame, const char *text) {
    pthread_mutex_lock(&state.lock);
    bool sent = send_text(frame, text);
    pthread_mutex_unlock(&state.lock);
    return sent;
}

void link_tell(const struct wire_frame *frame) {
    link_tell_text(frame, "");
}

void link_need(bool is_needed) {
    pthread_mutex_lock(&state.lock);
    if (is_needed && !state.is_needed) {
        if (state.session_number && !session_is_intact(&state.session))
            break_session();
        announce();
    }
    state.is_needed = is_needed;
    pthread_mutex_unlock(&state.lock);
}

bool link_is_answering(void) {
    pthread_mutex_lock(&state.lock);
    bool answering = state.last_reach == REACHED && !state.silent;
    pthread_mutex_unlock(&state.lock);
    return answering;
}

struct wire_page *link_page(void) {
    pthread_mutex_lock(&state.lock);
    struct wire_page *page = state.session.page;
    pthread_mutex_unlock(&state.lock);
    return page;
}

static bool open_first_session(struct session *session) {
    char problem[PROBLEM_BYTES];
    enum reach reach = session_open(session, &membership, true, problem);
    uint64_t wait_ms = reach == NO_BROKER ? membership_patience_ms(&membership) : 0, start_ms = clock_ms();
    struct interrupt_watch watch = {0};
    say_waiting(problem, wait_ms);
    while (reach == NO_BROKER && clock_ms() - start_ms < wait_ms && !interrupt_came(&watch)) {
        clock_sleep(TICK_MS);
        reach = session_open(session, &membership, false, problem);
    }
    interrupt_unwatch(&watch);
    if (reach != REACHED)
        log_unless_repeated(problem);
    return reach == REACHED;
}

bool link_join(const struct link_handlers *given, int gpu_count, const char *uuids) {
    char count[16];
    snprintf(count, sizeof count, "%d", gpu_count);
    handlers = given;
    membership_start(&membership, 0);
    annex_expect(&membership.folder, uuids);
    hello_add(&membership.hello, "gpus", count);
    if (settings_ranked(environ))
        hello_add(&membership.hello, "ranked", "1");
    struct session session;
    if (!open_first_session(&session))
        return false;
    handlers->greeted(&session);

    pthread_mutex_lock(&state.lock);
    bool started = thread_start(serve, (void *)state.reader);
    if (started)
        begin_session(&session);
    pthread_mutex_unlock(&state.lock);
    if (!started) {
        session_close(&session);
        log_unless_repeated("the process cannot start another thread, which its link to the broker needs.");
    }
    return started;
}

void link_forget(void) {
    session_close(&state.session);
    memset(&state, 0, sizeof state);
    pthread_mutex_init(&state.lock, NULL);
    state.session.fd = -1;
    interrupts_forget();
}
