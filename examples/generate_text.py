"""Generates text with a pretrained model from Hugging Face, with plain torch and through ck_mlir.

It needs transformers. It exits with status 1 if the two texts differ, which rounding can cause in 16 bits.
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ck_mlir.torch


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The fastest way to multiply two matrices is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="auto", help="where our kernels run, such as emulator:gfx942")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args(arguments)

    home = "cuda" if options.device == "auto" and torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(home)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(home)

    def generate():
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)[0])

    expected = generate()
    model.forward = torch.compile(model.forward, backend="ck_mlir", options={"device": options.device})
    text = generate()
    print(ck_mlir.torch.report(), f"torch:   {expected!r}", f"ck_mlir: {text!r}", sep="\n")
    return 0 if text == expected else 1


if __name__ == "__main__":
    sys.exit(main())
