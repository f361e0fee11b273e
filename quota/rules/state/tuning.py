"""Every number that the rules choose for themselves. docs/sharing.md explains them to users."""

from gpuquota.quota.sizes import GIB, MIB

# Contexts. Reported costs run from about 100 to 555 MiB.
CONTEXT_GUESS_BYTES = 576 * MIB
MAX_CONTEXT_BYTES = 2 * GIB  # a larger figure is some other memory, and teaches nothing
HEADROOM_BEYOND_CONTEXT_BYTES = 256 * MIB
HOST_HEADROOM_PARTS = 16  # where a card's memory is the host's, the host keeps one of so many parts
HOST_OWN_USE_PARTS = 16  # and no job waits for its own use to fall below one of so many
PROBE_BYTE_SECONDS = 4 * GIB * 60  # the most that a probe of `doctor` uses
SMALLEST_MAX_REQUEST_BYTES = GIB  # `max` waits for at least this much

BUFFER_UNIT_BYTES = 2 * MIB  # what the driver rounds a shared buffer up to

# The queue.
USAGE_HALF_LIFE_SECONDS = 3600.0
MAX_PASSES = 3  # gap fillers that may delay a waiting job
MAX_OVERTAKES = 16  # after so many later jobs it goes first, and keeps every card that could serve it
BACKFILL_DEPTH = 32  # of one user's waiting jobs, so many are tried again when room appears
QUIET_WAIT_SECONDS = 1.0  # a wait for memory that is on its way back is not announced before this
ANNOUNCE_AGAIN_SECONDS = 600.0

# Stopping.
GRACE_SECONDS = 10.0  # from SIGTERM to SIGKILL, for a time limit or the idle policy
NOTICE_SECONDS = 0.2  # for a job's process to print why it is about to get SIGTERM
IDLE_WARNING_SECONDS = 600.0  # before the idle policy acts, or half its time if that is less

# Accounts.
KEPT_COMMANDS = 1000  # of each user, for `auto`
KEPT_RUNS = 3  # of each command
OFFER_SECONDS = 60.0  # a submitted job that keeps its grant for longer is in history, though it never ran
SHORTEST_UNMANAGED_SECONDS = 1.0  # a process that is on a card for less leaves no history

# Taking back.
GIVE_BACK_SECONDS = 2.0  # how long a call waits for borrowers, or for a dead process's memory
HANDLER_SECONDS = 15.0  # for a borrower that is known to be at it. A shim bears 20 s of silence
TRIM_SECONDS = 1.0  # how long it waits for its siblings to trim
RETRY_SECONDS = 1.0  # a smaller request so soon after a denial is the same allocation, tried again
PRESS_GAP_SECONDS = 1.0
PRESS_AGAIN_SECONDS = 60.0
RECLAIM_LOOK_SECONDS = 0.25
BALLAST_SECONDS = 10.0  # how long a hung holder can keep a job's answer back
BALLAST_RETRY_SECONDS = 1.0
LEAVE_SECONDS = 2.0  # a process with no context and no memory has left the card after this

# Calls that wait.
REGROWTH_PARTS = 8  # a job may wait for its peak, and for one of so many parts more
FIRST_SECONDS = 5.0  # for a job that has waited to take the rest of what it needs
GROWING_SECONDS = 2.0  # a job with a new peak so lately is still growing
STARTING_SECONDS = 120.0  # but one that grows for longer than this keeps nobody waiting
STOPPED_SECONDS = 1.0  # after SIGTERM. A program that handles it can do so only once the call has returned
FEW_SUBMITTED = 2  # so many submitted borrowers are admitted by their requests alone

# Parking.
RESTORE_MARGIN_BYTES = 128 * MIB  # for each process and card. What a restore needs beyond its size is unknown
TURN_TRANSFERS = 3  # a job stays on the card so many times as long as its last park and wake took
SHORTEST_TURN_SECONDS = 1.0  # of a busy job
UNUSED_PROMISE_SECONDS = 10.0  # a job with nothing on the card yet may only be starting
QUIET_SECONDS = (0.01, 0.5)  # the least and the most time with no call before a process reports that
STEP_SECONDS = 30.0  # for a step of a park or a wake, and for the next line's bytes on top
SLOWEST_BYTES_PER_SECOND = 512 * MIB
LAG_SECONDS = 10.0  # what NVML shows of a parked process for longer counts as unmanaged
QUIET_WAKE_SECONDS = 10.0  # a wake's wait for a job that may be parked is not announced before this
SETBACK_SECONDS = (2.0, 60.0)  # before a job that could not be parked is tried again. It doubles
PROVE_AGAIN_SECONDS = (0.05, 2.0)  # so does this
UNLOCK_AGAIN_SECONDS = 5.0
NAMED_JOBS = 5  # that `why` tells a waiting job about
TELL_AGAIN_SECONDS = 60.0  # between two lines about parking on one job's stderr

# Looking at the cards.
FRESH_SAMPLE_SECONDS = 1.0  # how long a hung NVML can delay an admission or a status
POLL_SECONDS = 3.0  # how long to look often, once memory is expected back
POLL_GAP_SECONDS = (0.005, 0.1)
DOUBT_SECONDS = 5.0  # how long a block may take from its grant to the card
LINGER_SECONDS = 2.0  # after this, memory stays a dead process's only if NVML lists it or a child may pin it
BUSY_SAMPLES = 3
NOISE_BYTES = 64 * MIB  # less than any context, so not a dead process's memory

# Faults.
KEPT_TURNS = 50  # for a report
REST_SECONDS = 5.0  # after a fault in a step of `settling.py`. Less than a client waits for an answer

# Above these counts, work that would grow with them is left to the next sample.
FEW_ACCOUNTS = 8
FEW_BORROWERS = 32
