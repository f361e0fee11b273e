#include "link/thread.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>

bool thread_start(void *(*run)(void *), void *argument) {
    int saved_errno = errno;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started)
        pthread_detach(thread);
    errno = saved_errno;
    return started;
}
