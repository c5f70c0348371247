"""Unmodified models, small and with random weights."""

import functools
import re
import runpy
from pathlib import Path

import pytest

import ck_mlir as ck
from ck_mlir import compiler

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402

import torch_support  # noqa: E402
from torch_support import compiled, left_to_torch, moved  # noqa: E402

ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
TOKENS = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": None}
# What only makes or picks indices and masks.
MAY_STAY = {"arange", "cumsum", "embedding", "embedding_dense_backward", "gather", "index", "full", "ones", "new_ones"}
MAY_STAY |= {"lift_fresh_copy"}


def of_transformers(name, head="Model", **settings):
    return getattr(transformers, name + head)(getattr(transformers, f"{name}Config")(**settings))


def llama(layers=1):
    settings = {**ENCODER, **TOKENS, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": layers}
    return of_transformers("Llama", "ForCausalLM", **settings, num_key_value_heads=2, initializer_range=0.1)


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [32], "depths": [1], "num_labels": 8}
    return of_transformers("ResNet", "ForImageClassification", **sizes)


def sentences():
    """The second is padded."""
    return {
        "input_ids": torch.randint(64, (2, 9)),
        "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long(),
    }


def pictures():
    return {"pixel_values": torch.randn(2, 3, 16, 16)}


def with_statistics(model):
    """As built, a batch norm is the identity."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for tensor in (layer.running_mean, layer.running_var, layer.weight.data, layer.bias.data):
                tensor.uniform_(0.5, 1.5)
    return model.eval()


def assert_matches_torch(model, inputs, device, dtype=torch.float16):
    model, inputs = moved(with_statistics(model), dtype, device), moved(inputs, dtype, device)
    with torch.no_grad():
        own, exact = model(**inputs), moved(model, torch.float64)(**moved(inputs, torch.float64))
        ours, kept = compiled(model, device), []
        for _ in torch_support.calls_on(device):
            with ck.record() as launches:
                kept.append(ours(**inputs))
    for results in kept:
        torch_support.assert_as_exact_as_torch(*(x if torch.is_tensor(x) else x[0] for x in (results, own, exact)))
    assert left_to_torch() <= MAY_STAY
    return launches


def test_llama_takes_at_most_14_launches_a_layer(device):
    one, two = (len(assert_matches_torch(llama(layers), sentences(), device)) for layers in (1, 2))
    assert 0 < two - one <= 14


def test_resnet(device):
    assert_matches_torch(resnet(), pictures(), device)


OTHERS = {
    "GPT2": (sentences, {**ENCODER, **TOKENS}),
    "Bert": (sentences, {**ENCODER, **TOKENS, "attn_implementation": "eager"}),
    "ViT": (pictures, {**ENCODER, "image_size": 16, "patch_size": 4}),
    "ConvNext": (pictures, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 1.0}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_models(name, device, monkeypatch):
    """The emulator would add little to the two models above, and take a minute."""
    if device.startswith("emulator"):
        torch_support.interpreting(monkeypatch)
    inputs, settings = OTHERS[name]
    assert_matches_torch(of_transformers(name, **settings), inputs(), device, torch.bfloat16)


@pytest.mark.parametrize("name", ["torchvision resnet18", "torchvision mobilenet_v3_small", "timm convnext_atto"])
def test_models_of_other_libraries(name, device):
    package, name = name.split()
    library = pytest.importorskip(package)
    model = library.create_model(name) if package == "timm" else library.models.get_model(name)
    assert_matches_torch(model, {"x": torch.randn(2, 3, 32, 32)}, device, torch.bfloat16)


def test_generating_gives_torchs_tokens_and_stops_compiling(device):
    model, prompt = moved(llama().eval(), torch.float16, device), torch.randint(1, 64, (1, 5))
    generate = functools.partial(model.generate, prompt.to(model.device), max_new_tokens=8, do_sample=False)
    expected, forward, runs = generate(), compiled(model.forward, device), []

    @functools.wraps(model.forward)
    def counted(**inputs):
        result = forward(**inputs)
        runs.append((compiler.runs, len(re.findall("inference graph", ck.torch.report()))))
        return result

    model.forward = counted
    assert torch.equal(generate(), expected)
    assert len(runs) == 8 and len(set(runs[2:])) == 1


def losses(model, call, inputs, is_mixed):
    optimizer, found = torch.optim.SGD(model.train().parameters(), lr=0.1), []
    for _ in range(4):
        optimizer.zero_grad()
        with torch.autocast(model.device.type, torch.float16, enabled=is_mixed):
            loss = call(**inputs).loss
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize(("name", "is_mixed", "tolerance"), [("llama", True, 2e-3), ("resnet", False, 1e-4)])
def test_training_gives_torchs_losses(name, is_mixed, tolerance, device):
    """In 16 bits, rounding would flip some of ResNet's ReLUs, and torch's own losses would stray by a percent."""
    if name == "llama":
        model, inputs = llama(), {"input_ids": (ids := torch.randint(64, (2, 9))), "labels": ids}
    else:
        model, inputs = resnet(), {**pictures(), "labels": torch.tensor([1, 6])}
    ours, wide = moved(model, torch.float32, device), moved(model, torch.float64)
    expected = losses(wide, wide, moved(inputs, torch.float64), is_mixed=False)
    found = losses(ours, compiled(ours, device, fullgraph=False), moved(inputs, torch.float32, device), is_mixed)
    assert found == pytest.approx(expected, rel=tolerance) and expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(moved(ours.state_dict(), torch.float64), wide.state_dict(), rtol=0, atol=tolerance)


def run_example(name, *arguments):
    return runpy.run_path(str(Path(__file__).parents[3] / "examples" / name))["main"](list(map(str, arguments)))


def test_the_example_that_generates(tmp_path, monkeypatch, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}))
    for part in (llama(), transformers.PreTrainedTokenizerFast(tokenizer_object=words)):
        part.save_pretrained(tmp_path)
    torch_support.interpreting(monkeypatch)
    assert run_example("generate_text.py", "w5", "--model", tmp_path, "--tokens", 1, "--device", "cpu") == 0
    assert re.search(r"gated_gemm.*ck_mlir: 'w5 w\d+'", capsys.readouterr().out, re.DOTALL)


def test_the_example_that_classifies(tmp_path, monkeypatch, capsys):
    for part in (resnet(), transformers.ConvNextImageProcessor(size={"shortest_edge": 16})):
        part.save_pretrained(tmp_path)
    pytest.importorskip("PIL.Image").effect_noise((20, 20), 60).save(picture := tmp_path / "picture.png")
    torch_support.interpreting(monkeypatch)
    assert run_example("classify_image.py", picture, "--model", tmp_path, "--device", "cpu") == 0
    assert re.search(r"0 left to torch.*ck_mlir +LABEL_\d", capsys.readouterr().out, re.DOTALL)
