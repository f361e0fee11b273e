#include "link/frame.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

bool frame_parse(const void *data, size_t length, struct message *message) {
    struct wire_frame *frame = &message->frame;
    if (length < offsetof(struct wire_frame, id))
        return false;
    size_t frame_length = length < sizeof *frame ? length : sizeof *frame;
    size_t text_length = length - frame_length;
    if (text_length > WIRE_MAX_TEXT_BYTES)
        text_length = WIRE_MAX_TEXT_BYTES;
    memset(frame, 0, sizeof *frame);
    memcpy(frame, data, frame_length);
    memcpy(message->text, (const char *)data + frame_length, text_length);
    message->text[text_length] = '\0';

    if (frame->version == WIRE_VERSION)
        return frame_length == sizeof *frame;
    if (frame->kind != KIND_REFUSED || !message->text[0])
        snprintf(message->text, sizeof message->text,
                 "the broker speaks version %u of the protocol, and this job's gpuquota version %u.\n"
                 "          Install the same release for both.",
                 frame->version, (unsigned)WIRE_VERSION);
    frame->kind = KIND_REFUSED;
    return true;
}

bool frame_send(int socket, const struct wire_frame *frame, const char *text, size_t text_length) {
    struct wire_frame stamped = *frame;
    stamped.version = WIRE_VERSION;
    struct iovec parts[] = {{&stamped, sizeof stamped}, {(void *)text, text_length}};
    struct msghdr header = {.msg_iov = parts, .msg_iovlen = text_length ? 2 : 1};
    ssize_t sent;
    do
        sent = sendmsg(socket, &header, MSG_NOSIGNAL | MSG_DONTWAIT);
    while (sent < 0 && errno == EINTR);
    return sent >= 0;
}

void frame_answer_trim(int socket, const uint8_t gpu[16]) {
    struct wire_frame trimmed = {.kind = KIND_TRIMMED};
    memcpy(trimmed.gpu, gpu, sizeof trimmed.gpu);
    frame_send(socket, &trimmed, NULL, 0);
}

/* The first descriptor that came with the message. Any other is closed. */
static int take_descriptor(struct msghdr *header) {
    int first = -1;
    struct cmsghdr *control = CMSG_FIRSTHDR(header);
    if (!control || control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS)
        return -1;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= control->cmsg_len; at += sizeof(int)) {
        int fd;
        memcpy(&fd, CMSG_DATA(control) + at, sizeof fd);
        if (first < 0)
            first = fd;
        else
            close(fd);
    }
    return first;
}

enum arrival frame_receive(int socket, struct message *message, int flags) {
    char data[sizeof(struct wire_frame) + WIRE_MAX_TEXT_BYTES];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec part = {data, sizeof data};
    struct msghdr header = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    message->fd = -1;
    ssize_t length = recvmsg(socket, &header, flags | MSG_CMSG_CLOEXEC);
    if (length < 0)
        return errno == EINTR || errno == EAGAIN ? NOT_YET : HUNG_UP;
    message->fd = take_descriptor(&header);
    if (frame_parse(data, (size_t)length, message))
        return ARRIVED;
    message_discard(message);
    return HUNG_UP;
}

void message_discard(struct message *message) {
    if (message->fd >= 0)
        close(message->fd);
    message->fd = -1;
}
