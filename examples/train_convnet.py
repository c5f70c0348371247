"""Trains a small convolutional network twice, with plain torch and through ck_mlir, and compares the losses.

On a GPU it trains in mixed precision, and once more on a side stream. It exits with status 1 if the losses part.
"""

import argparse
import sys

import torch
import torch.nn.functional as F

import ck_mlir.torch

SHAPES = [(16, 8, 3, 3), (16,), (32, 16, 3, 3), (32,), (16, 32 * 8 * 8), (16,)]


def network(ops, x, w1, b1, w2, b2, w3, b3):
    """`ops` is torch.nn.functional or ck_mlir.torch."""
    x = F.relu(ops.conv2d(x, w1, b1, padding=1))
    x = F.relu(ops.conv2d(x, w2, b2, stride=2, padding=1))
    return ops.linear(x.flatten(1), w3, b3)


def train(ops, device, steps):
    """The loss at each step. Nothing waits for the GPU until the end."""
    random = torch.Generator().manual_seed(0)

    def normal(*shape):
        order = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        return torch.randn(shape, generator=random).to(device, memory_format=order)

    images, labels = normal(32, 8, 16, 16), torch.randint(16, (32,), generator=random).to(device)
    parameters = [(0.05 * normal(*shape)).requires_grad_() for shape in SHAPES]
    optimizer, losses = torch.optim.SGD(parameters, lr=0.05), []
    for _ in range(steps):
        with torch.autocast(device, torch.float16, enabled=device != "cpu"):
            loss = F.cross_entropy(network(ops, images, *parameters), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args(arguments)

    runs = {"torch": train(F, **vars(options)), "ck_mlir": train(ck_mlir.torch, **vars(options))}
    if options.device == "cuda":
        with torch.cuda.stream(torch.cuda.Stream()):
            runs["side stream"] = train(ck_mlir.torch, **vars(options))

    print("step", *(f"{name:>12}" for name in runs))
    for step, losses in enumerate(zip(*runs.values(), strict=True)):
        print(f"{step:4}", *(f"{loss:12.5f}" for loss in losses))
    tolerance = 1e-4 if options.device == "cpu" else 3e-3
    agree = all(torch.allclose(losses, runs["torch"], rtol=tolerance) for losses in runs.values())
    print(f"The losses {'agree' if agree else 'do not agree'} to {tolerance:g}.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
