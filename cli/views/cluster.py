"""`status --ray`: every node of a Ray cluster."""

import logging
import sys

from gpuquota.cli.output import plain, print_json, say
from gpuquota.cli.views.report import render
from gpuquota.cli.views.table import Style
from gpuquota.clients.adapters import ray as nodes
from gpuquota.quota.errors import Error
from gpuquota.quota.messages import STATUS_SCHEMA


def show_cluster(address: str, as_json: bool, *, every_job: bool) -> int:
    try:
        nodes.import_ray().init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise Error(f"no Ray cluster answers at {address}: {error}") from None
    found = nodes.status()
    if not found:
        raise Error("no node of this cluster offers GPU memory. See: gpuquota integrate ray")
    if as_json:
        rows = {node: None if isinstance(status, Error) else status for node, status in found.items()}
        print_json({"schema": STATUS_SCHEMA, "nodes": rows})
    for node, status in found.items():
        if isinstance(status, Error):
            say(f"node {node}: {status}")
        elif not as_json:
            lines = render(status, Style.of(sys.stdout), every_job=every_job)
            print(f"Node {plain(node)}", *lines, "", sep="\n")
    return int(any(isinstance(status, Error) for status in found.values()))
