"""Classifies a picture with a pretrained ResNet-50, with plain torch and through ck_mlir.

It needs transformers and Pillow. It exits with status 1 if the two choose different classes.
"""

import argparse
import sys

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import ck_mlir.torch


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--device", default="auto", help="where our kernels run, such as emulator:gfx942")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    options = parser.parse_args(arguments)

    home = "cuda" if options.device == "auto" and torch.cuda.is_available() else "cpu"
    model = AutoModelForImageClassification.from_pretrained(options.model, dtype=options.dtype).to(home)
    prepare = AutoImageProcessor.from_pretrained(options.model)
    pixels = prepare(Image.open(options.picture).convert("RGB"), return_tensors="pt").pixel_values.to(home, model.dtype)

    compiled = torch.compile(model, backend="ck_mlir", options={"device": options.device})
    with torch.no_grad():
        best = {
            "torch": model(pixels).logits[0].softmax(0).topk(3),
            "ck_mlir": compiled(pixels).logits[0].softmax(0).topk(3),
        }
    print(ck_mlir.torch.report())
    for name, (shares, classes) in best.items():
        found = (f"{model.config.id2label[i]} {share:.2%}" for share, i in zip(shares, classes.tolist(), strict=True))
        print(f"{name:8}", "; ".join(found))
    return 0 if best["torch"].indices[0] == best["ck_mlir"].indices[0] else 1


if __name__ == "__main__":
    sys.exit(main())
