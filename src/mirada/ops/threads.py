"""PyTorch's workers spin after each parallel operation, on the cores that Mirada's kernels need."""

import threading

import torch

_lock = threading.Lock()


def forgo_torch_workers() -> None:
    """From now on, torch computes on the calling thread alone. Other threads keep their workers."""
    # The count is kept per thread, but setting it also changes the default for threads that have not used torch yet.
    # Setting it back from a throwaway thread restores that default alone.
    with _lock:
        default = torch.get_num_threads()
        torch.set_num_threads(1)
        restore = threading.Thread(target=torch.set_num_threads, args=(default,))
        restore.start()
        restore.join()
