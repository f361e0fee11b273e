"""The tasks of a Ray driver that runs the first release look for these here, in workers that start later."""

from gpuquota.clients.adapters.ray import _claim, _status_here, _turn

__all__ = ["_claim", "_status_here", "_turn"]
