"""The ways of storing weights. Each is one file here, behind an interface of `base.py`.

A kind of file is listed in `checkpoint/weight_files.py`, and a quantisation in `checkpoint/quantization.py`.
"""
