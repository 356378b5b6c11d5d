"""A picture whose pixels are made by whichever thread first needs them."""

import threading
from collections.abc import Callable
from typing import Any

from PIL import Image

from mirada.core.media import Size


class DeferredPicture(Image.Image):
    """It is RGB, and loads on first use as an opened file does.

    A video's frames are handed out in this form, so that the threads which resize them also convert them.
    """

    def __init__(self, size: Size, make: Callable[[], Image.Image]) -> None:
        """`make` gives an RGB picture of that size."""
        super().__init__()
        self._mode = "RGB"
        self._size = size.width, size.height
        self._make: Callable[[], Image.Image] | None = make
        self._making = threading.Lock()  # A frame that is repeated may reach two threads at once.

    def load(self) -> Any:
        with self._making:
            if self._make is not None:
                self.im = self._make().im
                self._make = None
        return super().load()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or deep copy is an ordinary picture."""
        return Image.frombytes, (self.mode, self.size, self.tobytes())
