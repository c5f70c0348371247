"""Models with random weights in bf16, and one step of each. Those of transformers and torchvision are unmodified."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import plain_llama
import torch
import torchvision
import transformers

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
GPT_2_XL = {"n_embd": 1600, "n_head": 25, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}

Step = Callable[[], Any]  # gives the tensors to check


@dataclass(frozen=True)
class ModelCase:
    phase: str
    name: str
    build: Callable[[], torch.nn.Module]
    step: Callable[[torch.nn.Module, Callable[..., Any]], Step]  # of the model, and of what to call in its place

    @property
    def is_captured(self) -> bool:
        return self.phase == "decode"

    @property
    def is_dynamic(self) -> bool:
        return self.phase.startswith("symbolic")


def _llama(layers: int) -> torch.nn.Module:
    return transformers.LlamaModel(transformers.LlamaConfig(vocab_size=256, num_hidden_layers=layers, **LLAMA_3_8B))


def _gpt2(layers: int) -> torch.nn.Module:
    return transformers.GPT2Model(
        transformers.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, n_layer=layers, **GPT_2_XL)
    )


def _resnet(order: torch.memory_format) -> torch.nn.Module:
    return torchvision.models.resnet50().to(memory_format=order)


def _prefill(batch: int, tokens: int, model: Any, call: Callable[..., Any]) -> Step:
    ids = torch.randint(256, (batch, tokens), device=model.device)
    model.eval()
    return torch.no_grad()(lambda: call(ids)[0])


def _decode(batch: int, tokens: int, model: Any, call: Callable[..., Any], grows: bool = False) -> Step:
    """Each step adds one token to a cache that has half of `tokens` at first."""
    ids = torch.randint(256, (batch, tokens // 2), device=model.device)
    cache = transformers.DynamicCache() if grows else transformers.StaticCache(model.config, tokens)
    with torch.no_grad():
        model.eval()(ids, past_key_values=cache)
    last = ids[:, :1].clone(memory_format=torch.contiguous_format)
    return torch.no_grad()(lambda: call(last, past_key_values=cache)[0])


def _classify(batch: int, order: torch.memory_format, model: Any, call: Callable[..., Any]) -> Step:
    images = torch.randn(batch, 3, 224, 224).bfloat16().to(next(model.eval().parameters()), memory_format=order)
    return torch.no_grad()(lambda: call(images))


def _train_classifier(batch: int, order: torch.memory_format, model: Any, call: Callable[..., Any]) -> Step:
    """The gradient of the last layer is checked, since rounding flips ReLUs all the way back to the first."""
    wanted = list(model.train().parameters())[::-1]
    images = torch.randn(batch, 3, 224, 224).bfloat16().to(wanted[0], memory_format=order)
    dy = torch.randn(batch, len(wanted[0])).bfloat16().to(wanted[0])
    return lambda: torch.autograd.grad(call(images), wanted, dy)[1]


def _train(batch: int, tokens: int, model: Any, call: Callable[..., Any]) -> Step:
    """Forward and backward. An optimiser would add the same time to both sides."""
    x, dy = (
        torch.randn(batch, tokens, model.config.hidden_size).bfloat16().to(model.device, model.dtype) for _ in range(2)
    )
    wanted = [x.requires_grad_(), *model.train().parameters()]
    return lambda: torch.autograd.grad(call(inputs_embeds=x, use_cache=False)[0], wanted, dy, allow_unused=True)[0]


def _plain(phase: str, batch: int, tokens: int, model: Any, call: Callable[..., Any]) -> Step:
    like, length = next(model.parameters()), 1 if phase == "decode" else tokens

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=like.device).bfloat16().to(like)

    x, dy, angles = *normal(2, batch, length, plain_llama.WIDTH), normal(length, plain_llama.HEAD)
    arguments = [x.clone(), angles.cos(), angles.sin()]
    if phase == "train":
        wanted = [arguments[0].requires_grad_(), *model.parameters()]
        return lambda: torch.autograd.grad(call(*arguments), wanted, dy)[0]
    if phase == "decode":
        shape = batch, plain_llama.SHARED_HEADS, tokens, plain_llama.HEAD
        arguments += [[[normal(*shape), normal(*shape)] for _ in model], torch.tensor([tokens - 1], device=x.device)]
    return torch.no_grad()(lambda: call(*arguments))


def model_cases(seed: int) -> list[ModelCase]:
    draw, bind, cases = random.Random(seed).randint, functools.partial, []

    def add(phase: str, name: str, build: Any, step: Any, batch: int, size: Any) -> None:
        title = f"{phase} {batch}x{size if isinstance(size, int) else '224x224'}, {name}"
        cases.append(ModelCase(phase, title, build, bind(step, batch, size)))

    def add_llamas(phase: str, layers: int, step: Any, sizes: list[tuple[int, int]]) -> None:
        add(phase, "transformers' Llama-3-8B", bind(_llama, layers), step, *sizes[0])
        add(phase, "plain Llama-3-8B", bind(plain_llama.Layers, layers), bind(_plain, phase), *sizes[1])

    add_llamas("prefill", 2, _prefill, [(draw(2, 8), draw(300, 1100)), (1, draw(2000, 8192))])
    add_llamas("decode", 4, _decode, [(batch, 256 * draw(4, 16)) for batch in (draw(2, 16), 1)])
    add_llamas("train", 1, _train, [(draw(2, 4), 128 * draw(8, 16)) for _ in range(2)])
    add("train", "transformers' GPT-2 XL", bind(_gpt2, 1), _train, draw(6, 12), 1024)
    for name, order in {"NCHW": torch.contiguous_format, "channels last": torch.channels_last}.items():
        add("classify", f"ResNet-50, {name}", bind(_resnet, order), _classify, 16 * draw(2, 12), order)
    add("symbolic prefill", "transformers' Llama-3-8B", bind(_llama, 2), _prefill, 1, draw(1000, 4000))
    add("symbolic decode", "transformers' Llama-3-8B", bind(_llama, 4), bind(_decode, grows=True), 1, draw(500, 4000))
    add(
        "train",
        "ResNet-50, NCHW",
        torchvision.models.resnet50,
        _train_classifier,
        16 * draw(2, 8),
        torch.contiguous_format,
    )
    return cases
