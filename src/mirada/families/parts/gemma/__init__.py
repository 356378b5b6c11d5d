"""What the decoders of Gemma 3, 3n and 4 share."""
