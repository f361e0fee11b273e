"""llama.cpp's CUDA build, which is no Python program and so starts under `gpuquota run`."""

import http.client
import json
import socket

import pytest

from support import MiB, wait_until
from support.box import GPUQUOTA
from system.frameworks.installed import prefix, python, pytorchs_libraries, searching
from system.frameworks.scripts import PROGRAMS

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.simulated,
    pytest.mark.machine(switches={"kernels": "skip"}),
]

LAYERS = 8
LAYER_BYTES = 24 * MiB + MiB // 2


@pytest.fixture
def llama(box):
    """Starts one of its programs on a model of 196 MiB, under `run` if there are flags for that."""
    model = box.folder / "model.gguf"
    box.run(python("gguf"), PROGRAMS / "make_gguf.py", model)

    def start(program, *arguments, run=()):
        command = [
            prefix("llama.cpp") / "bin" / program,
            "--model",
            model,
            "--threads",
            1,
            "--ubatch-size",
            8,
        ]
        capped = [GPUQUOTA, "run", *run, "--"] if run else []
        return box.start(*capped, *command, *arguments, **searching(box, pytorchs_libraries()))

    return start


def ask(path, route, **body):
    """The server's answer, or None while it is not ready."""
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        if connection.sock.connect_ex(path):
            return None
        connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else None


def serve(box, llama, *arguments, run=()):
    path = box.socket_path()
    options = ["--host", path, "--parallel", 1, "--slot-save-path", box.folder, "--no-warmup"]
    server = llama("llama-server", *options, *arguments, run=run)
    wait_until(lambda: server.poll() is not None or ask(path, "/health"), "the model is loaded", 120)
    assert server.poll() is None, server.stderr_text
    return server, path


def test_server_fits_its_layers_to_the_limit_and_its_cache_goes_to_the_card_and_back(box, llama, allocator):
    # Only the CPU computes here, so that is where a cache with real values comes from.
    on_cpu, path = serve(box, llama, "--device", "none")
    assert ask(path, "/completion", prompt="limit", n_predict=1)
    tokens = ask(path, "/slots/0?action=save", filename="from-cpu")["n_saved"]
    on_cpu.end()
    cache = (box.folder / "from-cpu").read_bytes()
    assert tokens > 5 and len(set(cache)) == 256

    # After the margin that it is told to leave, there is room for five layers and not for six.
    limit = box.context_bytes + (32 + 136) * MiB
    run = ["--limit", f"{limit}B", "--allocator", allocator]
    server, path = serve(box, llama, "--fit-target", 32, run=run)
    assert f"offloaded {5 + 1}/{LAYERS + 1} layers to GPU" in server.stderr_text  # the output counts as one
    assert "CUDA0 KV buffer size" in server.stderr_text

    assert ask(path, "/slots/0?action=restore", filename="from-cpu")["n_restored"] == tokens
    assert ask(path, "/slots/0?action=save", filename="from-card")
    assert (box.folder / "from-card").read_bytes() == cache

    answer = ask(path, "/completion", prompt="job", n_predict=2, ignore_eos=True)
    assert answer["tokens_predicted"] == 2
    holder_bytes = box.context_bytes if allocator == "pool" else 0
    assert box.context_bytes + 5 * LAYER_BYTES < box.used_bytes() - holder_bytes <= limit
    assert box.job()["denials"] == 0


def test_model_that_is_forced_past_the_limit_is_refused(box, llama):
    limit = box.context_bytes + (LAYERS - 1) * LAYER_BYTES
    forced = ["--gpu-layers", "all", "--fit", "off", "--host", box.socket_path()]
    process = llama("llama-server", *forced, run=["--limit", f"{limit}B"])
    assert process.wait() == 1
    assert 'job "llama-server" was refused' in process.stderr_text
    assert "cudaMalloc failed: out of memory" in process.stderr_text
    assert box.machine.peak_bytes() == box.context_bytes
