"""What the families share in undoing the work of llama.cpp's converter."""
