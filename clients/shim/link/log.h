/* Messages for the user's stderr. They keep errno, take no stdio lock and never raise SIGPIPE. */
#pragma once

/* Writes "gpuquota: ", the message and a newline. */
void log_say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The same, the first time that this line is reached. */
#define log_once(...)                                                                                        \
    do {                                                                                                     \
        static _Atomic int said;                                                                             \
        if (said++ == 0)                                                                                     \
            log_say(__VA_ARGS__);                                                                            \
    } while (0)

/* The same, unless it is the text of the last message: programs retry what fails. */
void log_unless_repeated(const char *text);
