"""GPU memory limits for Ray's tasks and actors. Run as a program, it prints what this node offers."""

import json
import sys

from gpuquota.clients.adapters.ray import RESOURCE, remote, resources, status
from gpuquota.quota.errors import Error

__all__ = ["RESOURCE", "remote", "resources", "status"]

if __name__ == "__main__":
    try:
        print(json.dumps(resources()))
    except Error as error:
        sys.exit(f"gpuquota: {error}")
