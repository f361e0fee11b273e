"""A subcommand is a line in `COMMANDS` and a module of that name here, which has

__doc__              the text of its --help
EXAMPLES             optional: shown below the options
configure(parser)    adds its options
main(options)        does the work, and returns the exit status
"""

COMMANDS = {
    "demo": "Watch a greedy job starve its neighbour, then the same jobs capped, and one parked",
    "run": "Run a command under a GPU memory limit",
    "submit": "Put a command in your queue, which outlives the terminal",
    "logs": "Print a submitted job's output",
    "wait": "Wait for submitted jobs to end",
    "status": "Show the GPUs, the jobs on them and the queue",
    "top": "The same, live, with keys to sort, filter, resize and stop",
    "history": "List jobs that ran or run, and each user's GiB-hours",
    "quota": "Show your quotas, and what counts against them",
    "why": "Explain why a job waits or was refused memory",
    "resize": "Change the limit or the request of a job while it runs",
    "prioritize": "Move a job up or down the queue",
    "reclaim": "Ask a job to give back the memory that it does not need",
    "park": "Move a job's GPU memory to the host, until it is used again",
    "wake": "Bring a parked job back to its GPUs",
    "stop": "End a job and all its processes",
    "remove": "Remove a buffer that jobs share",
    "events": "Follow what the broker decides, as it happens",
    "serve": "Run the broker",
    "kubernetes": "Run the driver that gives pods their share of a node's GPUs",
    "doctor": "Check that limits work on this machine",
    "integrate": "Print the steps for systemd, login shells, containers, Jupyter, Slurm, Ray or Kubernetes",
    "sim": "Run a command on simulated GPUs",
    "completion": "Print the completion script for bash, zsh or fish",
}

# The exit status of every failure, in place of 1 and 2. It is here because a module may fail to load.
FAILURES = {"run": 125}
