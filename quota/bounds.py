"""Bounds on what one user can ask of a broker. All are far above real use."""

MAX_JOBS_PER_USER = 4096
MAX_MEMBERS_PER_USER = 8192  # processes, each counted once for every job and way in which it is connected
MAX_CONNECTIONS_PER_USER = 8192
MAX_PENDING_PER_USER = 256  # control requests that wait for an answer, reservations aside
MAX_DEMANDS_PER_MEMBER = 1024  # a process's requests that wait for an answer, on one GPU
HISTORY_DAYS = 90
MAX_HISTORY_JOBS = 100_000
MAX_BUFFERS_PER_USER = 256  # shared ones: each costs the broker a descriptor
MAX_BUFFER_USES_PER_USER = 4096  # attachments to them, and waits for one
MAX_TOKEN_CHARS = 128
MAX_CONFIG_BYTES = 1 << 20
STOP_SLACK_SECONDS = 5.0  # how long `stop` waits after SIGKILL, for the memory to come back
MAX_BOOKED = 1_000_000  # jobs in one submission
MAX_ID = 10**12  # that a caller may name, beyond those that were handed out
