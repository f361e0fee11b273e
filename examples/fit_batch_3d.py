"""A 3D network finds its batch size. At 70, its activations are one block of 8.96 GB: over its 8 GiB limit.

python examples/fit_batch_3d.py
gpuquota sim --set kernels=skip -- python examples/fit_batch_3d.py     # with no GPU: it only allocates
"""

import gpuquota

gpuquota.limit("8GiB")  # before PyTorch loads CUDA

import torch  # noqa: E402
from torch import nn  # noqa: E402

# A depthwise convolution runs on PyTorch's own kernels. Other layers need cuDNN or cuBLAS, and a real card.
network = nn.Sequential(
    nn.Conv3d(2, 32, kernel_size=3, padding=1, groups=2),  # gives [batch, 32, 100, 100, 100]
    nn.ReLU(inplace=True),
    nn.AvgPool3d(10),
).cuda()


def step(batch: int) -> None:
    attempt = f"batch {batch}: activations of {batch * 32 * 100**3 * 4 / 1e9:.2f} GB"
    try:
        network(torch.randn(batch, 2, 100, 100, 100, device="cuda")).mean().backward()
    except torch.OutOfMemoryError:
        print(f"{attempt}, too large")
        raise
    network.zero_grad()
    print(f"{attempt}, fits")


print("largest batch:", gpuquota.fit_batch(step, start=70))
