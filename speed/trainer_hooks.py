"""What this folder replaces in the trainer, which finds this file by its name."""

from .engine import FastEngine
from .kernels import use_fast_kernels

HOOKS = {"Engine": FastEngine, "use_fast_kernels": use_fast_kernels}
