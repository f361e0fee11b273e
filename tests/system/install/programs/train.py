"""An ordinary PyTorch job. After each stage it prints a line of JSON, and waits for a line."""

import json

import torch

BLOCK_BYTES = 256 << 20


def report(**figures):
    print(json.dumps(figures), flush=True)
    input()


def main():
    blocks = []
    try:
        while len(blocks) < 32:
            blocks.append(torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        pass
    count = len(blocks)

    # The workers start only now, so they inherit whatever stands for those blocks.
    rows = torch.randint(256, (64, 128), dtype=torch.uint8)
    loader = torch.utils.data.DataLoader(rows, batch_size=8, num_workers=2, persistent_workers=True)

    def run_epoch(room):
        return torch.equal(torch.cat([room.copy_(batch).cpu() for batch in loader]), rows)

    intact = run_epoch(blocks[0][: 8 * 128].view(8, 128))
    report(blocks=count, total_bytes=torch.cuda.mem_get_info()[1], intact=intact)

    blocks.clear()
    torch.cuda.empty_cache()
    workers = len(torch.multiprocessing.active_children())
    report(reserved_bytes=torch.cuda.memory_reserved(), workers=workers)

    report(intact=run_epoch(torch.empty(8, 128, dtype=torch.uint8, device="cuda")))


if __name__ == "__main__":
    main()
