/* One message of quota/wire.py, on a SEQPACKET socket. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "wire.h"

struct message {
    struct wire_frame frame;
    int fd; /* the receiver's to close, or -1 */
    char text[WIRE_MAX_TEXT_BYTES + 1];
};

/* Reads what a broker sent. A message of another version becomes a refusal. False if it is none at all. */
bool frame_parse(const void *data, size_t length, struct message *message);

/* Never blocks, and never raises SIGPIPE. */
bool frame_send(int socket, const struct wire_frame *frame, const char *text, size_t text_length);

void frame_answer_trim(int socket, const uint8_t gpu[16]);

enum arrival { ARRIVED, NOT_YET, HUNG_UP };

/* Blocks until a message comes, the socket's timeout passes or a signal is handled. */
enum arrival frame_receive(int socket, struct message *message, int flags);

void message_discard(struct message *message);
