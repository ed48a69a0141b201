"""Songs in: from audio files and their descriptions to training tensors."""
