"""Finished adapters: describing, converting and merging them."""
