"""Stops jobs. A broker that colleagues share has no right to signal them, and leaves that to the caller."""

import os
import subprocess
import sys
import time

from gpuquota.clients.api.channel import RETRY_SECONDS, Control
from gpuquota.clients.environment import without_job
from gpuquota.quota import messages
from gpuquota.quota.bounds import STOP_SLACK_SECONDS
from gpuquota.quota.errors import Error


def stop(control: Control, request: messages.Stop | messages.StopWaiting) -> messages.Stopped:
    grace_seconds = request.grace_seconds if isinstance(request, messages.Stop) else STOP_SLACK_SECONDS
    stopped = control.call(request, messages.Stopped, grace_seconds)
    if not stopped.orders:
        return stopped
    command = [sys.executable, "-P", "-m", "gpuquota.broker.stopping"]
    orders, environ = "\n".join(stopped.orders).encode(), without_job(os.environ)
    if subprocess.run(command, input=orders, env=environ, start_new_session=True).returncode:
        raise Error("the job's processes could not be signalled")
    deadline = time.monotonic() + STOP_SLACK_SECONDS
    while True:
        jobs = control.call(messages.GetStatus(), messages.StatusReply).status.jobs
        remaining = [job.id for job in jobs if job.id in stopped.jobs]
        if not remaining or time.monotonic() >= deadline:
            return messages.Stopped(stopped.jobs, remaining)
        time.sleep(RETRY_SECONDS)
