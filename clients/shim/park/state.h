/* How the process stands, for the three threads that park it. The link's thread takes orders (park.c), one
 * thread makes the driver's calls (steps.c), and one tells the broker and watches the clock (watch.c). */
#pragma once
#include <pthread.h>

#include "link/link.h"
#include "park/obstacles.h"

struct park {
    pthread_mutex_t lock; /* guards all; never held across a driver call, and taken before the link's */
    pthread_cond_t changed;
    enum wire_stage stage;
    uint64_t order;     /* the number of the last PARK */
    unsigned locks;     /* LOCKs that were taken up, so that one which was called off is told from the next */
    bool is_locked;     /* the driver is. In a RUNNING or LOCKING process, Unlock is then due */
    bool is_stuck;      /* Unlock has failed, and is being tried again */
    bool goes_on_alone; /* a LOCKED process is not to wait for an UNLOCK */
    unsigned closings;  /* how often the driver has been locked */
    bool has_sleeper;
    uint64_t proved_ms; /* RESTORE's time of day */

    const char *call; /* the driver's call that is under way */
    uint64_t call_ms; /* how long it has taken, while the process was not stopped */
    bool call_hangs;

    uint64_t quiet_ms;            /* UINT64_MAX if the broker has not said that the job may be parked */
    bool is_introduced;           /* to the latest broker */
    bool is_heard;                /* by a broker that knows parking */
    bool owes_report;             /* also if nothing has changed */
    bool starts_anew;             /* the quiet period */
    bool has_failed;              /* as `reason` says, and the broker has not been told */
    char reason[OBSTACLES_BYTES]; /* why the last step was declined or failed */
    bool has_reason;              /* for one report: a passing reason must not be taken for a lasting one */

    bool has_stepper, has_watcher;
};

extern struct park park;

/* All need the lock. */

/* Has both threads look again. */
void park_announce(void);

/* Sets the stage, for the broker to be told. */
void park_become(enum wire_stage stage);

/* Gives the text of the next report. */
void park_explain(bool is_failure, const char *format, ...) __attribute__((format(printf, 2, 3)));

void park_reset(void);
