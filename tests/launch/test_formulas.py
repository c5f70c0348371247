"""Formulas on tensors that live on a GPU."""

import numpy as np
import pytest
from formula_support import assert_all_match

import ck_mlir as ck
from gpu_tensors import torch_gpu
from support import f32, f64, random


def test_running_statistics_are_updated_in_place_on_a_stream(gpu):
    x, old = random(50, 24, dtype=f32), abs(random(2, 24, dtype=f32))
    data, mean, variance = map(gpu.put, (x, *old))
    op = ck.BatchNorm.like(data, running_mean=mean, running_var=variance, training=True, dynamic=0)
    kernel = ck.compile(op, gpu.target, sizes={"size0": 4096})
    y, *_ = kernel.enqueue(data, mean, variance, out=(None, mean, variance))
    exact = x.astype(f64)
    updated = 0.9 * old + 0.1 * np.array([exact.mean(0), exact.var(0, ddof=1)])
    normal = (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-5)
    assert_all_match([gpu.get(t) for t in (y, mean, variance)], (normal, *updated))
    with pytest.raises(ck.OperandError, match="out shares memory with x"):
        kernel.enqueue(data, mean, variance, out=data)


def test_several_launches_and_their_workspace_are_captured_on_a_gpu():
    gpu, x = torch_gpu(), random(3, 5000, dtype=f32)
    data, graph = gpu.put(0 * x), gpu.torch.cuda.CUDAGraph()
    kernel = ck.compile(ck.Softmax.like(data), gpu.target, "block=1x256x1,waves=1x1,split_k=20")
    kernel(data)
    with gpu.torch.cuda.graph(graph):
        result = kernel.enqueue(data)
    data.copy_(gpu.put(x))
    graph.replay()
    weights = np.exp(x.astype(f64))
    assert_all_match([gpu.get(result)], [weights / weights.sum(-1, keepdims=True)])
