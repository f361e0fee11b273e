"""What the first release's clients can read, and how a reply is put in those words.

They fail on a state, an event kind or a reply type that they do not know, and pass over a new field.
They stay installed in users' environments, so the words below are never added to: whatever is not among
them falls back by itself.
"""

from msgspec.structs import replace

from gpuquota.quota import messages as say

_JOB_STATES = ("waiting", "running", "orphaned")
_BUFFER_STATES = ("loading", "ready", "recovering", "removed")
_SELF_TESTS = ("untested", "running", "passed", "failed")
_EVENT_KINDS = ("admitted", "waiting", "denied", "resized", "pressure", "idle", "ended", "over_limit")


def readable(body: say.ReplyBody) -> say.ReplyBody | None:
    """The nearest reply that such a client can read, or none if it is to be left out."""
    match body:
        case say.Event():
            return body if body.kind in _EVENT_KINDS else None
        case say.StatusReply():
            return replace(body, status=_status(body.status))
        case say.Reserved() | say.JobReply():
            return replace(body, job=_job(body.job))
        case say.Removed():
            return replace(body, buffers=[_buffer(buffer) for buffer in body.buffers])
        case say.Done() | say.Waiting() | say.Released() | say.Explanation() | say.Reclaimed():
            return body
        case say.Stopped() | say.History() | say.Failure():
            return body
    return None


def _status(status: say.Status) -> say.Status:
    return replace(
        status,
        gpus=[_gpu(gpu) for gpu in status.gpus],
        jobs=[_job(job) for job in status.jobs],
        buffers=[_buffer(buffer) for buffer in status.buffers],
    )


def _job(job: say.JobStatus) -> say.JobStatus:
    if job.state in _JOB_STATES:
        return job
    return replace(job, state="running" if job.pids else "waiting", reason=_truth(job.state, job.reason))


def _gpu(gpu: say.GpuStatus) -> say.GpuStatus:
    gpu = replace(gpu, total_bytes=max(1, gpu.total_bytes))  # their `top` divides by it
    if gpu.self_test in _SELF_TESTS:
        return gpu
    return replace(gpu, self_test="untested", self_test_detail=_truth(gpu.self_test, gpu.self_test_detail))


def _buffer(buffer: say.BufferStatus) -> say.BufferStatus:
    # Of the four, it promises least: the buffer exists, and may not be ready.
    return buffer if buffer.state in _BUFFER_STATES else replace(buffer, state="recovering")


def _truth(word: str, detail: str | None) -> str:
    return f"{word}: {detail}" if detail else word
