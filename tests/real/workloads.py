"""Ordinary uses of each framework, which know nothing of gpuquota. They run inside a puppet.

Each returns numbers that must not depend on a limit. `device` is "cpu" when they are only rehearsed.
Each `fill_…` takes blocks until the framework reports out-of-memory, or until it has `most` of them.
"""

import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS is repeatable only with this

BLOCK_BYTES = 256 << 20
_held = []


def _torch():
    import torch

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    return torch


def _convolutional_network(device):
    nn = _torch().nn
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 16 * 16, 128), nn.ReLU(), nn.Linear(128, 10)),
    ).to(device)


def copies(device):
    """The runtime alone, with no kernel and no library."""
    torch = _torch()
    torch.use_deterministic_algorithms(False)  # or a new tensor would be filled by a kernel
    values = torch.arange(1 << 20, dtype=torch.int32)
    pinned = values.pin_memory() if device == "cuda" else values
    back = pinned.to(device, non_blocking=True).clone().cpu()
    assert torch.equal(back, values)
    return back.sum().item()


def training(device):
    """cuDNN and cuBLAS. Dropping the cache between steps makes the allocator reuse freed blocks."""
    torch = _torch()
    network = _convolutional_network(device)
    images, targets = torch.randn(64, 3, 32, 32).to(device), torch.randn(64, 10).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for step in range(20):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(network(images), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        if step % 3 == 0:
            torch.cuda.empty_cache()
    losses = [loss.item() for loss in losses]
    assert losses[-1] < losses[0], losses
    return losses


def compiled(device):
    torch = _torch()

    def layer(inputs, weights):
        return torch.relu(inputs @ weights) * 2 + 1

    # Small whole numbers, so that the result is exact whichever kernel the compiler picks.
    inputs, weights = (torch.randint(-3, 4, (256, 256)).float().to(device) for _ in range(2))
    backend = "inductor" if device == "cuda" else "aot_eager"  # compiling C++ would slow the rehearsal
    result = torch.compile(layer, fullgraph=True, backend=backend)(inputs, weights)
    assert torch.equal(result, layer(inputs, weights))
    return result.double().sum().item()


def graphs(device):
    """The capture allocates: its tensors come from a private pool that starts empty."""
    torch = _torch()
    network = _convolutional_network(device).eval().requires_grad_(False)
    images = torch.randn(64, 3, 32, 32).to(device)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # libraries must have set themselves up before a capture
        network(images)
    torch.cuda.current_stream().wait_stream(side)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = network(images)
    sums = []
    for _ in range(3):
        images.copy_(torch.randn(images.shape))
        graph.replay()
        torch.testing.assert_close(result, network(images), atol=1e-3, rtol=1e-3)
        sums.append(result.double().sum().item())
    return sums


def triton_kernel(device):
    """Triton asks the driver about every pointer that it is given."""
    from vector_sum import add

    torch = _torch()
    left = torch.arange(1 << 16, dtype=torch.float32, device=device)
    total = torch.empty_like(left)
    add[(64,)](left, left * 2, total, BLOCK=1024)
    assert torch.equal(total, left * 3)
    return total.double().sum().item()


def collective(device):
    """One rank, since NCCL refuses two on one card. It still makes its communicator and buffers."""
    torch = _torch()
    distributed = torch.distributed
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    values = torch.arange(1 << 20, dtype=torch.float32, device=device)
    gathered = torch.empty_like(values)
    distributed.all_reduce(values)
    distributed.all_gather([gathered], values)
    total = gathered.double().sum().item()
    distributed.destroy_process_group()
    assert total == (1 << 20) * ((1 << 20) - 1) / 2
    return total


def fill_torch(most):
    torch = _torch()
    torch.use_deterministic_algorithms(False)  # or empty() would run a kernel to fill the block
    return _fill(
        lambda: torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cuda"), torch.OutOfMemoryError, most
    )


def cupy_arithmetic(device):
    """CuPy has its own copy of the runtime, linked statically, and compiles kernels as it goes."""
    import cupy

    matrix = (cupy.arange(512 * 512, dtype=cupy.float64) % 7).reshape(512, 512)
    product = cupy.asnumpy(matrix @ matrix + 1)
    expected = cupy.asnumpy(matrix)
    assert (product == expected @ expected + 1).all()
    return float(product.sum())


def fill_cupy(most):
    import cupy

    return _fill(lambda: cupy.empty(BLOCK_BYTES, dtype=cupy.uint8), cupy.cuda.memory.OutOfMemoryError, most)


def jax_arithmetic(device):
    """With no flags JAX takes three quarters of the total that it is told, in one block."""
    import jax
    import numpy

    assert jax.default_backend() == {"cuda": "gpu", "cpu": "cpu"}[device]
    matrix = (numpy.arange(256 * 256, dtype=numpy.float32) % 7).reshape(256, 256)
    product = numpy.asarray(jax.jit(lambda values: values @ values + 1)(matrix))
    assert (product == matrix @ matrix + 1).all()
    return float(product.sum(dtype=numpy.float64))


def fill_jax(most):
    import jax

    def take():
        try:
            return jax.numpy.zeros(BLOCK_BYTES, dtype="uint8").block_until_ready()
        except (RuntimeError, ValueError) as error:  # its type depends on where the refusal surfaces
            if "RESOURCE_EXHAUSTED" in str(error):
                raise MemoryError from error
            raise

    return _fill(take, MemoryError, most)


def _fill(take, out_of_memory, most):
    """Returns whether a block was refused."""
    try:
        while len(_held) < most:
            _held.append(take())
    except out_of_memory:
        return True
    return False
