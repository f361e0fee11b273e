"""What a PyTorch puppet can be told to do. None of it needs a kernel, or knows of gpuquota."""

import contextlib

import torch

MARK_BYTES = 4096  # of each end of a tensor; the rest is left untouched, as it is host memory when simulated
tensors = []
_capture = contextlib.ExitStack()


def _mark(number):
    return torch.randint(
        256, (MARK_BYTES,), dtype=torch.uint8, generator=torch.Generator().manual_seed(number)
    )


def _empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def hold(size):
    """Keeps a new tensor with a mark of its own at both ends. Returns False if it is out of memory."""
    try:
        tensor = _empty(size)
    except torch.OutOfMemoryError:
        return False
    for end in (tensor[:MARK_BYTES], tensor[-MARK_BYTES:]):
        end.copy_(_mark(len(tensors)))
    tensors.append(tensor)
    return True


def fill(size, most=1000):
    """Holds tensors until one is refused. Returns how many are held."""
    while len(tensors) < most and hold(size):
        pass
    return len(tensors)


def intact():
    """How many of the tensors still have both their marks."""
    return sum(
        all(torch.equal(end.cpu(), _mark(number)) for end in (tensor[:MARK_BYTES], tensor[-MARK_BYTES:]))
        for number, tensor in enumerate(tensors)
    )


def drop():
    tensors.clear()


def cache(size, count):
    """Leaves that much in the allocator's cache, as a large batch does."""
    batch = [_empty(size) for _ in range(count)]
    del batch
    torch.cuda.synchronize()


def empty_cache():
    torch.cuda.empty_cache()


def reserved_bytes():
    return torch.cuda.memory_reserved()


def free_and_total():
    return torch.cuda.mem_get_info()


def begin_capture(size):
    """Captures a copy of the first tensor through a new block, which must come from the driver."""
    global graph, copied
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    _capture.enter_context(torch.cuda.stream(stream))
    graph.capture_begin()  # torch.cuda.graph would first empty the cache
    _capture.callback(graph.capture_end)
    copied = _empty(size)[:MARK_BYTES]
    copied.copy_(tensors[0][:MARK_BYTES])


def end_capture_and_replay():
    """Whether the graph then does its copy."""
    _capture.close()
    graph.replay()
    torch.cuda.synchronize()
    return torch.equal(copied.cpu(), _mark(0))


def load_batches(context):
    """Whether worker processes deliver every row to the card, through pinned memory."""
    rows = torch.arange(64 * 128, dtype=torch.float32).reshape(64, 128)
    loader = torch.utils.data.DataLoader(
        rows, batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context=context
    )
    on_card = [batch.cuda(non_blocking=True) for batch in loader]
    return torch.equal(torch.cat([batch.cpu() for batch in on_card]), rows)
