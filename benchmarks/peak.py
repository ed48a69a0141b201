"""Runs a script with its arguments, and then prints the most memory that it reserved on a GPU."""

import runpy
import sys

import torch


def main() -> None:
    sys.argv = sys.argv[1:]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        for module in (torch.cuda, torch.xpu):
            if module.is_initialized():
                reserved = max(module.max_memory_reserved(index) for index in range(module.device_count()))
                print(f"Reserved at most: {reserved / 2**30} GiB")


if __name__ == "__main__":
    main()
