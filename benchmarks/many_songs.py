"""Time and peak memory of checking 200 and 2,000 songs of four minutes, each count in a process of its own."""

import os
import sys
import time
from pathlib import Path

from acestep_lora.data import check_songs, open_tensor_dir

from .common import benchmark_parser, measured, one_song


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--check", type=Path, help="only check this folder, and print the seconds")
    options = parser.parse_args()
    if options.check:
        started = time.perf_counter()
        check_songs(open_tensor_dir(str(options.check)))
        return print(time.perf_counter() - started)
    song, figures = next(one_song(options.work_dir, 240).glob("*.pt")), []
    for count in (200, 2000):
        folder = options.work_dir / f"{count}-songs"
        folder.mkdir(exist_ok=True)
        for link in (folder / f"{number}.pt" for number in range(count)):
            link.unlink(missing_ok=True)
            os.link(song, link)  # so that the disk's speed stays out of it
        output, _, peak = measured([sys.executable, "-m", "benchmarks.many_songs", "--check", str(folder)])
        figures.append((float(output), peak))
        print(f"{count} songs: {float(output):.1f} s, {peak:.3f} GiB")
    print(f"ratios: time {figures[1][0] / figures[0][0]:.1f}, memory {figures[1][1] / figures[0][1]:.2f}")


if __name__ == "__main__":
    main()
