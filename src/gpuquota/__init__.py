"""A GPU memory limit for each job on a shared NVIDIA card.

    gpuquota.limit("4GiB")                      # cap this process, before it loads CUDA

    with gpuquota.Client() as client, client.reserve(limit="4GiB") as job:
        buffer = job.allocate("1GiB")           # memory that the broker owns
        subprocess.run(command, env=job.env)    # a child under the same limit

Every capped Python imports this package as it starts, so each name is loaded on first use.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuquota.clients.adapters.notebook import load_ipython_extension as load_ipython_extension
    from gpuquota.clients.api.batch import fit_batch as fit_batch
    from gpuquota.clients.api.client import Client as Client
    from gpuquota.clients.api.events import Events as Events
    from gpuquota.clients.api.job import Job as Job
    from gpuquota.clients.api.usage import Usage as Usage
    from gpuquota.clients.api.usage import usage as usage
    from gpuquota.clients.buffers.buffer import Buffer as Buffer
    from gpuquota.clients.pressure import on_pressure as on_pressure
    from gpuquota.clients.startup import limit as limit
    from gpuquota.quota.errors import BrokerUnavailable as BrokerUnavailable
    from gpuquota.quota.errors import BufferExists as BufferExists
    from gpuquota.quota.errors import DeviceFull as DeviceFull
    from gpuquota.quota.errors import Error as Error
    from gpuquota.quota.errors import InvalidValue as InvalidValue
    from gpuquota.quota.errors import NoSuchBuffer as NoSuchBuffer
    from gpuquota.quota.errors import NoSuchJob as NoSuchJob
    from gpuquota.quota.errors import NotPermitted as NotPermitted
    from gpuquota.quota.errors import QuotaExceeded as QuotaExceeded
    from gpuquota.quota.messages import Event as Event
    from gpuquota.quota.messages import Status as Status

_HOMES = {
    "fit_batch": "clients.api.batch",
    "Buffer": "clients.buffers.buffer",
    "Client": "clients.api.client",
    "Events": "clients.api.events",
    "Job": "clients.api.job",
    "load_ipython_extension": "clients.adapters.notebook",
    "on_pressure": "clients.pressure",
    "limit": "clients.startup",
    "Usage": "clients.api.usage",
    "usage": "clients.api.usage",
    "BrokerUnavailable": "quota.errors",
    "BufferExists": "quota.errors",
    "DeviceFull": "quota.errors",
    "Error": "quota.errors",
    "InvalidValue": "quota.errors",
    "NoSuchBuffer": "quota.errors",
    "NoSuchJob": "quota.errors",
    "NotPermitted": "quota.errors",
    "QuotaExceeded": "quota.errors",
    "Event": "quota.messages",
    "Status": "quota.messages",
}

if not TYPE_CHECKING:  # to a type checker, a module's __getattr__ would make every misspelling valid
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gpuquota' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(f"gpuquota.{_HOMES[name]}", fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
