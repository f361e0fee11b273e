"""A broker that serves metrics on loopback, and what they say."""

import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def serve(box):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    broker = box.serve("--metrics", port)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return broker, port, lambda: opener.open(f"http://127.0.0.1:{port}/metrics", timeout=60).read().decode()


def samples(text, name):
    families = text_string_to_metric_families(text)
    return [(s.labels, s.value) for family in families for s in family.samples if s.name == name]
