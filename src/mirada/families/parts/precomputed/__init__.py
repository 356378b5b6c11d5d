"""Reads media that a user has already processed or encoded, in the names and shapes of transformers' processors."""
