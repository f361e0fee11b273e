#include "link/interrupt.h"

#include <pthread.h>
#include <signal.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned watchers;
static struct sigaction programs;
static _Atomic unsigned count;

static void note_and_pass_on(int number, siginfo_t *info, void *context) {
    count++;
    if (programs.sa_flags & SA_SIGINFO)
        programs.sa_sigaction(number, info, context);
    else
        programs.sa_handler(number);
}

static void step_in(void) {
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) != 0 || action.sa_handler == SIG_DFL ||
        action.sa_handler == SIG_IGN || action.sa_sigaction == note_and_pass_on)
        return;
    programs = action;
    action.sa_sigaction = note_and_pass_on;
    action.sa_flags |= SA_SIGINFO;
    sigaction(SIGINT, &action, NULL);
}

static void step_out(void) {
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) == 0 && action.sa_sigaction == note_and_pass_on)
        sigaction(SIGINT, &programs, NULL);
}

bool interrupt_came(struct interrupt_watch *watch) {
    if (!watch->begun) {
        *watch = (struct interrupt_watch){.begun = true, .seen = count};
        pthread_mutex_lock(&lock);
        if (watchers++ == 0)
            step_in();
        pthread_mutex_unlock(&lock);
    }
    return count != watch->seen;
}

void interrupt_pass_over(struct interrupt_watch *watch) {
    watch->seen = count;
}

void interrupt_unwatch(struct interrupt_watch *watch) {
    if (!watch->begun)
        return;
    pthread_mutex_lock(&lock);
    if (--watchers == 0)
        step_out();
    pthread_mutex_unlock(&lock);
}

void interrupts_forget(void) {
    pthread_mutex_init(&lock, NULL);
    if (watchers)
        step_out();
    watchers = 0;
}
