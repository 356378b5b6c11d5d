"""The activation functions that every back end has. No torch here, so that configs can name them."""

from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid"]
