"""The models beside the decoder: the VAE, the text encoder and the condition encoder."""
