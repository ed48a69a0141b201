"""Sound out: sampling with a model and its adapters."""
