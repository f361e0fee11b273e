"""Metrics, as Prometheus's own parser and promtool read them."""

import json
import re
import socket

import psutil
import pytest

import gpuquota
from support import ROOT, GiB, MiB, greedy, wait_for_value
from support.metrics import samples, serve
from support.puppet import PROGRAM

pytestmark = pytest.mark.simulated
MONITORING = ROOT / "monitoring"
NAME = 'a"b\\c} 1'


def listening(broker):
    return [tuple(connection.laddr) for connection in psutil.Process(broker.pid).net_connections()]


def test_figures_have_dcgms_labels_and_are_served_on_loopback(box):
    broker, port, scrape = serve(box)
    assert listening(broker) == [("127.0.0.1", port)]
    job = box.puppet(limit="2GiB", name=NAME, allocator="direct")
    job.alloc(GiB)
    job.try_alloc(GiB)

    card, text = {"gpu": "0", "UUID": box.machine.uuid(0)}, scrape()
    assert samples(text, "gpuquota_job_used_bytes") == [(card | {"user": "root", "name": NAME}, 1280 * MiB)]
    assert samples(text, "gpuquota_gpu_available_bytes") == [(card, 14 * GiB)]
    assert ({"kind": "denied", "user": "root"}, 1) in samples(text, "gpuquota_events_total")
    assert str(PROGRAM) not in text
    box.machine.set_busy(job.pid)
    wait_for_value(lambda: samples(scrape(), "gpuquota_gpu_utilization_ratio"), [(card, 0.5)])
    job.exit()
    wait_for_value(lambda: samples(scrape(), "gpuquota_job_used_bytes"), [])


def test_series_are_bounded_and_still_add_up(box):
    _, _, scrape = serve(box)
    with gpuquota.Client(box.env()["GPUQUOTA_DIR"]) as client:
        for number in range(54):
            client.reserve("260MiB", name=f"job{number}")
        series = samples(scrape(), "gpuquota_job_limit_bytes")
    assert (len(series), sum(value for _, value in series)) == (51, 54 * 260 * MiB)


def test_metrics_are_off_by_default_and_a_bad_or_taken_port_is_named(box):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = box.gpuquota("serve", "--metrics", taken.getsockname()[1], check=False)
    assert done.returncode == 1 and "already in use" in done.stderr
    done = box.gpuquota("serve", "--metrics", "localhost:99999", check=False)
    assert done.returncode == 2 and "1 to 65535" in done.stderr
    assert listening(box.serve()) == []


@pytest.mark.frameworks
def test_promtool_accepts_the_metrics_the_alerts_and_the_dashboards_queries(box):
    greedy.need("promtool")
    _, _, scrape = serve(box)
    box.puppet(limit="2GiB", name=NAME)
    (box.folder / "metrics").write_text(text := scrape())
    box.run("sh", "-c", "promtool check metrics <metrics")

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel{number}", "expr": query} for number, query in enumerate(queries)]
    (box.folder / "panels.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    box.run("promtool", "check", "rules", "panels.yml", MONITORING / "alerts.yml")
    used = set(re.findall(r"gpuquota_\w+", " ".join(queries) + (MONITORING / "alerts.yml").read_text()))
    assert used <= set(re.findall(r"# TYPE (\w+)", text))
