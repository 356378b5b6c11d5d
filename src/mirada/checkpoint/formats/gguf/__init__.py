"""GGUF, the format of llama.cpp. One file holds a decoder with its sizes and vocabulary, and an mmproj its encoders."""
