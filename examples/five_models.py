"""Five model servers share a card that has room for two. Whichever is asked comes back by itself.

python examples/five_models.py
gpuquota sim -- python examples/five_models.py     # with no GPU

Parking is experimental: see docs/parking.md. `five_models.py NAME MIB` is one plain CUDA server.
"""

import contextlib
import http.client
import http.server
import subprocess
import sys
import threading
import time

from cuda.bindings import driver as cuda

MODELS = ("chat", "code", "speech", "vision", "search")
WEIGHTS_MIB = 512  # a real model would fill its limit, and need as much host memory while it is parked
LAYERS = 8
ANSWER_BYTES = 32


def checked(answer):
    result, *values = answer
    if result != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA failed with {result.name}")
    return values[0] if values else None


def serve(name: str, weights_mib: str) -> None:
    """Prints its port. `GET /3` answers with the first bytes of layer 3, from the GPU."""
    checked(cuda.cuInit(0))
    context = checked(cuda.cuDevicePrimaryCtxRetain(0))
    checked(cuda.cuCtxSetCurrent(context))
    layers = {}
    for number in range(LAYERS):
        layer = layers[f"/{number}"] = checked(cuda.cuMemAlloc((int(weights_mib) << 20) // LAYERS))
        checked(
            cuda.cuMemcpyHtoD(layer, f"layer {number} of {name}".encode().ljust(ANSWER_BYTES), ANSWER_BYTES)
        )

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path not in layers:
                return self.send_error(404)
            answer = bytearray(ANSWER_BYTES)
            checked(cuda.cuCtxSetCurrent(context))
            checked(cuda.cuMemcpyDtoH(answer, layers[self.path], ANSWER_BYTES))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer.rstrip())

        def log_message(self, *_: object) -> None:
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


def ask(port: int, layer: int) -> str:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", f"/{layer}")
        return connection.getresponse().read().decode()


def main() -> None:
    gpuquota = [sys.executable, "-m", "gpuquota"]
    run = [*gpuquota, "run", "--device", "0", "--limit", "40%", "--park-after", "0.5s", "--wait", "2m"]
    ports = {}
    with contextlib.ExitStack() as servers:
        for name in MODELS:
            command = [*run, "--name", name, "--", sys.executable, __file__, name, str(WEIGHTS_MIB)]
            server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            if not (port := servers.enter_context(server).stdout.readline()):
                sys.exit(f"the server {name} did not start, for the reason above")
            ports[name] = int(port)
            print(f"{name} serves http://127.0.0.1:{ports[name]}/0", flush=True)
        for layer, name in enumerate(("chat", "chat", "code", "speech", "vision", "search")):
            began = time.monotonic()
            answer = ask(ports[name], layer)
            print(f'{name} answers "{answer}" in {time.monotonic() - began:.2f} s', flush=True)
        subprocess.run([*gpuquota, "status"], check=True)


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()
