"""Prints the card's total, then trains a small network for as many steps as each line of stdin says."""

import sys
import time

import torch
from torch import nn

if "--no-libraries" in sys.argv:  # a depthwise convolution runs on PyTorch's own kernels
    groups, head = 64, nn.Identity()
else:
    groups, head = 1, nn.Linear(1024, 10)
layers = [layer for _ in range(8) for layer in (nn.Conv2d(64, 64, 3, padding=1, groups=groups), nn.ReLU())]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), head).cuda()
optimizer = torch.optim.AdamW(model.parameters())
inputs = torch.randn(64, 64, 64, 64, device="cuda")
labels = torch.randint(10, (64,), device="cuda")


def train(steps: int) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


train(10)
print(torch.cuda.mem_get_info()[1], flush=True)
for line in sys.stdin:
    print(train(int(line)), flush=True)
