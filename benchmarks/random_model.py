"""Writes a full-size model with random weights in the published layout: 2B takes 4.1 GiB of disk, XL 18 GiB."""

import argparse
from pathlib import Path

from acestep_lora.tools.synthetic import REAL_2B, REAL_XL, write_audio_models, write_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["2b", "xl", "audio"], help="audio is the VAE and the text encoder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="fewer decoder layers than the real model has")
    options = parser.parse_args()
    if options.size == "audio":
        return write_audio_models(options.folder, real_sizes=True)
    fields = REAL_2B if options.size == "2b" else REAL_XL
    fields = fields | ({"num_hidden_layers": options.layers} if options.layers else {})
    write_model(options.folder, fields, shards=1 if options.size == "2b" else 4)


if __name__ == "__main__":
    main()
