#include "link/session.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "link/annex.h"
#include "link/clock.h"
#include "link/log.h"

enum { REPLY_PATIENCE_MS = 60000, MAX_STARTS = 20 };

void membership_start(struct membership *membership, uint32_t flags) {
    char *const *settings = settings_environment();
    folder_choose(&membership->folder, settings);
    hello_start(&membership->hello, settings);
    membership->settings_length = 0;
    membership->flags = flags;
}

uint64_t membership_patience_ms(const struct membership *membership) {
    char *const *settings = settings_environment();
    const char *root = settings_find(settings, "JOB_PID");
    char self[24];
    snprintf(self, sizeof self, "%ld", (long)getpid());
    bool is_worker = root && strcmp(root, self) != 0 && folder_has_served(&membership->folder) &&
                     !(folder_is_own(&membership->folder) && membership->folder.python);
    /* A pod has been admitted too, and its node's broker may be restarting. */
    return is_worker || settings_claim_count(settings) ? settings_wait_ms(settings_find(settings, "WAIT")) : 0;
}

bool session_is_intact(const struct session *session) {
    struct stat found;
    return session->fd >= 0 && fstat(session->fd, &found) == 0 && found.st_dev == session->device &&
           found.st_ino == session->inode;
}

void session_close(struct session *session) {
    if (session_is_intact(session))
        close(session->fd);
    session->fd = -1;
}

static enum arrival await_reply(struct session *session, struct message *reply) {
    for (uint64_t end_ms = clock_ms() + REPLY_PATIENCE_MS; clock_ms() < end_ms;) {
        enum arrival arrival = session_is_intact(session) ? frame_receive(session->fd, reply, 0) : HUNG_UP;
        if (arrival == HUNG_UP)
            return HUNG_UP;
        if (arrival == NOT_YET)
            continue;
        if (reply->frame.kind == KIND_REFUSED && reply->frame.id == SESSION_PROBE_ID)
            session->has_refused_probe = true;
        else if (reply->frame.kind >= KIND_OK && reply->frame.kind <= KIND_REFUSED)
            return ARRIVED;
        else if (reply->frame.kind == KIND_PARK && session->order)
            session->order(&reply->frame);
        else if (reply->frame.kind == KIND_NOTICE)
            log_unless_repeated(reply->text);
        else if (reply->frame.kind == KIND_TRIM) /* nothing can be given back just now */
            frame_answer_trim(session->fd, reply->frame.gpu);
        message_discard(reply);
    }
    return NOT_YET;
}

bool session_ask(struct session *session, const struct wire_frame *request, struct message *reply) {
    return session_is_intact(session) && frame_send(session->fd, request, NULL, 0) &&
           await_reply(session, reply) == ARRIVED;
}

static struct wire_page *map_page(int fd) {
    struct stat found;
    if (fd < 0 || fstat(fd, &found) != 0 || (uint64_t)found.st_size < sizeof(struct wire_page))
        return NULL;
    void *page = mmap(NULL, sizeof(struct wire_page), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return page == MAP_FAILED ? NULL : page;
}

static enum reach greet(struct session *session, struct membership *membership, char *problem) {
    struct hello *hello = &membership->hello;
    struct wire_frame request = {.kind = KIND_HELLO, .flags = membership->flags, .count = (uint64_t)getpid()};
    struct message reply;
    /* A broker that is full refuses and hangs up at once, so there may be a reply even if this fails. */
    if (!frame_send(session->fd, &request, hello->text, hello->length))
        shutdown(session->fd, SHUT_RD); /* that reply stays readable, and no other is waited for */
    enum arrival arrival = await_reply(session, &reply);
    if (arrival != ARRIVED) {
        snprintf(problem, PROBLEM_BYTES, "the broker in %.1024s %s", membership->folder.path,
                 arrival == HUNG_UP ? "hung up."
                                    : "does not answer. See whether it is stopped, and restart it.");
        return NO_BROKER;
    }
    session->page = reply.frame.kind == KIND_OK ? map_page(reply.fd) : NULL;
    message_discard(&reply);
    if (!session->page) {
        bool explained = reply.frame.kind != KIND_OK && reply.text[0];
        snprintf(problem, PROBLEM_BYTES, "%.2000s",
                 explained ? reply.text
                           : "the job's credit page could not be had. Is it out of descriptors?");
        return TURNED_AWAY;
    }
    session->wait_ms = reply.frame.size;
    session->quiet_ms =
        reply.frame.flags & FLAG_PARKS && reply.frame.count <= INT64_MAX ? reply.frame.count : UINT64_MAX;
    if (!membership->settings_length)
        membership->settings_length = hello->length;
    hello->length = membership->settings_length;
    hello_add(hello, "resume", reply.text);
    return REACHED;
}

static enum reach try_open(struct session *session, struct membership *membership, char *problem) {
    *session = (struct session){.fd = -1};
    enum reach reach = annex_connect(&membership->folder, &session->fd, problem);
    struct stat found;
    if (reach != REACHED)
        return reach;
    if (fstat(session->fd, &found) == 0) {
        session->device = found.st_dev;
        session->inode = found.st_ino;
    }
    if (!membership->only_connects && (reach = greet(session, membership, problem)) != REACHED)
        session_close(session);
    return reach;
}

enum reach session_open(struct session *session, struct membership *membership, bool may_start,
                        char problem[PROBLEM_BYTES]) {
    uint64_t end_ms = clock_ms() + REPLY_PATIENCE_MS;
    enum reach reach = try_open(session, membership, problem);
    may_start |= reach == NO_BROKER && folder_is_left_to_us(&membership->folder);
    /* More than once, since a broker may be leaving, or be replaced, just as it is found. */
    for (int starts = 0; reach == NO_BROKER && may_start && starts < MAX_STARTS; starts++) {
        if (clock_ms() >= end_ms || !folder_is_own(&membership->folder) ||
            !folder_start_broker(&membership->folder, problem))
            break;
        reach = try_open(session, membership, problem);
    }
    return reach;
}
