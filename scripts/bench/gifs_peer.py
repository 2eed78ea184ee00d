"""The peer of gifs.py: a plain, batched PyTorch script.

gifs_peer.py FRAMES.json SIZE OUT.npy, where FRAMES.json maps each GIF to its sampled frames.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def frames(sampled, size):
    for path, numbers in sampled.items():
        with Image.open(path) as gif:
            for number in numbers:
                gif.seek(number)
                yield np.asarray(gif.convert("RGB").resize((size, size), Image.Resampling.BICUBIC))


def main(listing, size, out):
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    started = time.perf_counter()
    stream, vectors = frames(json.loads(Path(listing).read_text()), int(size)), []
    with torch.inference_mode():
        while batch := list(itertools.islice(stream, 32)):
            pixels = (torch.from_numpy(np.stack(batch)) / 255 - MEAN) / STD
            vectors.append(model(pixels.permute(0, 3, 1, 2)).pooler_output)
    np.save(out, torch.nn.functional.normalize(torch.cat(vectors)).numpy())
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
