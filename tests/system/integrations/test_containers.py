"""The printed flags, given to real Podman: pid, mount and user namespaces, and an image with no gpuquota."""

import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import GiB, greedy, users, wait_until

pytestmark = [pytest.mark.simulated, pytest.mark.frameworks]
NAME = 'it\'s "$a", b'

# Two processes of the image's own Python, whose blocks would fit only if each had a limit to itself.
WORKERS = """
import ctypes, importlib.util, os, time
assert not importlib.util.find_spec("gpuquota") and os.getpid() == 1 and os.getuid() == 0
read, write = os.pipe()
is_parent = os.fork()
if is_parent:
    os.read(read, 1)
cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0))
cuda.cuCtxSetCurrent(handle)
print(cuda.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(1 << 30)), flush=True)
os.write(write, b".")
while is_parent and not os.path.exists("/box/restarted"):
    time.sleep(0.05)
if is_parent:
    print(cuda.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(400 << 20)), flush=True)
time.sleep(600)
"""


def printed_flags(box):
    script = box.gpuquota("integrate", "docker", "--limit", "2GiB", "--name", NAME).stdout
    flags = re.search(r"podman run .*?\n(.*?)#\s+IMAGE COMMAND", script, re.DOTALL)[1]
    return [re.sub(r"^#\s+| \\$", "", line) for line in flags.splitlines()]


def container(box, flags, *command):
    """The image is the host's /usr. The simulated cards come in as `--device` brings in real ones."""
    image, shared, cards = box.folder / "image", box.folder / "shared", box.machine.env["GPUQUOTA_SIM"]
    if not image.exists():
        shared.mkdir()
        for name in ("etc", "run", "opt", "tmp"):
            (image / name).mkdir(parents=True)
        shutil.copytree(box.machine.library_folder, image / "driver")
        for name in ("bin", "lib", "lib64"):
            (image / name).symlink_to(f"usr/{name}")
        box.run("chown", "-hR", "user0:user0", image)
    podman = [
        *("podman", "--root=/var/lib/podman", "--storage-driver=vfs", "--events-backend=none"),
        *("--cgroup-manager=cgroupfs", "--runtime=crun", "run", "--cgroups=disabled", "--network=none"),
        *("--ulimit=host", f"--uidmap=0:{users.UIDS['user0']}:1", "-v/usr:/usr:ro", f"-v{shared}:/box"),
        *(f"-v{cards}:{cards}", f"-eGPUQUOTA_SIM={cards}", "-eLD_LIBRARY_PATH=/driver"),
    ]
    line = " ".join([shlex.join(podman), *flags, shlex.join(["--rootfs", str(image), *command])])
    # crun wants one kind of cgroup tree even when it uses none. The pid namespace ends the container.
    line = f"mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /dev/shm; {line}"
    return box.start("unshare", "-pf", "--kill-child", "--mount-proc", "sh", "-c", line, LD_PRELOAD=None)


@pytest.fixture
def root(box):
    greedy.need("podman", "crun", "/usr/bin/python3")
    root = box.own_system()
    (root / "etc/gpuquota").mkdir()
    (root / "etc/gpuquota/config.toml").write_text("")
    return root


def test_container_is_one_job_of_its_user_and_outlives_a_restart_of_the_broker(box, root):
    broker = box.serve_system(root)
    job = container(box, printed_flags(box), "python3", "-c", WORKERS)
    wait_until(lambda: job.stdout_text.count("\n") == 2 or job.poll() is not None, timeout_seconds=90)
    assert job.stdout_text == "0\n2\n", job.stderr_text
    status = box.job(NAME)
    assert (status["user"], len(status["pids"]), status["gpus"][0]["limit_bytes"]) == ("user0", 2, 2 * GiB)

    broker.terminate()
    broker.wait()
    box.serve_system(root)
    (box.folder / "shared/restarted").touch()
    wait_until(lambda: job.stdout_text.count("\n") == 3)
    assert job.stdout_text == "0\n2\n0\n"
    assert box.job_bytes(NAME) >= (512 + 1024 + 400) << 20


def test_missing_mount_is_an_error_and_not_a_private_broker(box, root):
    box.serve_system(root)
    flags = [flag for flag in printed_flags(box) if "target=/run/gpuquota" not in flag]
    code = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
    job = container(box, flags, "python3", "-c", code)
    job.wait()
    assert job.stdout_text == "True\n" and "/run/gpuquota" in job.stderr_text
    assert box.status()["jobs"] == []


def test_dockerspawners_container_has_the_folders_that_its_variables_name(box, root):
    from dockerspawner import DockerSpawner
    from traitlets.config import PyFileConfigLoader

    setting = box.gpuquota("integrate", "jupyter", "--limit", "2GiB", "--file", "jupyterhub_config.py").stdout
    admins = f"c.DockerSpawner.read_only_volumes = {{'{greedy.build(box)}': '/opt/greedy'}}\n"
    (box.folder / "hub.py").write_text(admins + setting)
    config = PyFileConfigLoader("hub.py", str(box.folder)).load_config()
    user = SimpleNamespace(name="user0", url="/user/user0/")
    hub = SimpleNamespace(api_url="", base_url="/hub/", public_host="")
    spawner = DockerSpawner(config=config, user=user, hub=hub)

    # What it would send to Docker's daemon.
    flags = [f"-v{source}:{bind['bind']}:{bind['mode']}" for source, bind in spawner.volume_binds.items()]
    flags += [f"-e{name}={value}" for name, value in spawner.get_env().items()]
    box.serve_system(root)
    job = container(box, map(shlex.quote, flags), "/bin/sh", "-c", "/bin/true; /opt/greedy")
    greedy.assert_capped(box, job, "greedy", "user0", 2)
    assert "ld.so" not in job.stderr_text


def test_compose_reads_the_same_mounts_and_variables(box):
    import yaml

    greedy.need("docker-compose")
    text = box.gpuquota("integrate", "docker", "--name", NAME, "--file", "compose.yaml").stdout
    Path(box.folder / "compose.yaml").write_text(text)
    service = yaml.safe_load(box.run("docker-compose", "config").stdout)["services"]["job"]
    assert service["environment"]["GPUQUOTA_NAME"].replace("$$", "$") == NAME
    sources = {volume["target"]: Path(volume["source"]) for volume in service["volumes"]}
    assert sources["/run/gpuquota"] == Path(box.env()["GPUQUOTA_DIR"])
    folder, _, module = service["environment"]["LD_AUDIT"].rpartition("/")
    assert (sources[folder] / module).is_file(), json.dumps(service)
