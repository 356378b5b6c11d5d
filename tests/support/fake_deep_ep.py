"""A stand-in for DeepEP's `Buffer`, for ranks that are threads. It follows version 2.1's docstrings and assertions.

Results hold rubbish until they are waited for, as they would on a card.
"""

import os
import queue
from collections import defaultdict
from types import SimpleNamespace

import torch

topk_idx_t = torch.int64


def groups(count):
    mail = [[queue.SimpleQueue() for _ in range(count)] for _ in range(count)]
    handles = [SimpleNamespace(rank=rank, size=count, mail=mail) for rank in range(count)]
    return [SimpleNamespace(index=handle.rank, count=count, handle=handle) for handle in handles]


def _rubbish(shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else 10**6, dtype=dtype)


def _late(*results):
    """Tensors, and the function that fills them."""
    tensors = [_rubbish(result.shape, result.dtype) for result in results]
    return *tensors, lambda: [tensor.copy_(result) for tensor, result in zip(tensors, results, strict=True)]


def _expect(tensor, dtype, dim=2):
    assert tensor.dtype == dtype
    assert tensor.dim() == dim
    assert tensor.is_contiguous()


class _Config:
    def get_nvl_buffer_size_hint(self, hidden_bytes, num_ranks):
        return 2560 * hidden_bytes * min(num_ranks, 8)

    def get_rdma_buffer_size_hint(self, hidden_bytes, num_ranks):
        return 0 if num_ranks <= 8 else 320 * hidden_bytes * num_ranks


class Buffer:
    num_sms = 20
    get_dispatch_config = get_combine_config = staticmethod(lambda num_ranks: _Config())

    def __init__(
        self,
        group,
        num_nvl_bytes=0,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=24,
        *,
        explicitly_destroy=False,
    ):
        assert not num_rdma_bytes or group.size > 8 or low_latency_mode
        assert num_rdma_bytes // 16 < 2**31 - 1
        self.rank, self.ranks, self._mail = group.rank, group.size, group.mail
        self._nvl, self._rdma, self._qps = num_nvl_bytes, num_rdma_bytes, num_qps_per_rank
        self._low_latency, self._unreceived = low_latency_mode, False
        self._depth = int(os.environ.get("NVSHMEM_QP_DEPTH", "1024"))

    @staticmethod
    def get_low_latency_rdma_size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts):
        return 4 * num_experts * num_max_dispatch_tokens_per_rank * (2 * hidden + hidden // 32) + 128

    def _send(self, parcels):
        for rank, parcel in enumerate(parcels):
            self._mail[rank][self.rank].put(parcel)

    def _collect(self):
        return [box.get(timeout=20) for box in self._mail[self.rank]]

    def get_dispatch_layout(self, topk_idx, num_experts):
        _expect(topk_idx, topk_idx_t)
        assert ((topk_idx >= -1) & (topk_idx < num_experts)).all()
        in_rank = (topk_idx[:, :, None] // (num_experts // self.ranks) == torch.arange(self.ranks)).any(1)
        per_expert = topk_idx[topk_idx >= 0].bincount(minlength=num_experts).int()
        return in_rank.sum(0).int(), None, per_expert, in_rank, None

    def dispatch(
        self,
        x,
        *,
        num_tokens_per_rank,
        num_tokens_per_rdma_rank,
        is_token_in_rank,
        num_tokens_per_expert,
        topk_idx,
        topk_weights,
        async_finish,
    ):
        _expect(x, torch.bfloat16), _expect(topk_idx, topk_idx_t), _expect(topk_weights, torch.float32)
        assert async_finish
        assert num_tokens_per_rdma_rank is None
        assert self._nvl >= _Config().get_nvl_buffer_size_hint(2 * x.shape[1], self.ranks)
        assert num_tokens_per_rank.tolist() == is_token_in_rank.sum(0).tolist()
        slots, parcels = len(num_tokens_per_expert) // self.ranks, []
        for rank, rows in enumerate(is_token_in_rank.T):
            here = topk_idx[rows] // slots == rank
            parcels.append((x[rows], torch.where(here, topk_idx[rows] % slots, -1), topk_weights[rows] * here))
        self._send(parcels)
        parcels = self._collect()
        *received, wait = _late(*map(torch.cat, zip(*parcels, strict=True)))
        handle = is_token_in_rank, [len(parcel[0]) for parcel in parcels]
        return *received, [], handle, SimpleNamespace(current_stream_wait=wait)

    def combine(self, x, handle, *, async_finish):
        _expect(x, torch.bfloat16)
        assert async_finish
        in_rank, counts = handle
        self._send(x.clone().split(counts))
        total = torch.zeros(len(in_rank), x.shape[1])
        for rows, part in zip(in_rank.T, self._collect(), strict=True):
            total[rows] += part
        combined, wait = _late(total.bfloat16())
        return combined, None, SimpleNamespace(current_stream_wait=wait)

    def _send_early(self, parcels, take_in):
        """Returns the receiving hook."""
        assert self._low_latency
        assert not self._unreceived, "a send clears the signals of the one before it"
        self._unreceived = True
        self._send(parcels)

        def hook():
            assert self._unreceived
            self._unreceived = False
            take_in(self._collect())

        return hook

    def low_latency_dispatch(self, x, topk_idx, most, num_experts, *, use_fp8=True, return_recv_hook=False):
        _expect(x, torch.bfloat16), _expect(topk_idx, topk_idx_t)
        slots, hidden = num_experts // self.ranks, x.shape[1]
        assert (use_fp8, return_recv_hook) == (False, True)
        assert ((topk_idx >= -1) & (topk_idx < num_experts)).all()
        assert len(x) == len(topk_idx) <= most
        assert most * self.ranks % 4 == 0
        assert self._depth >= 2 * (most + 1)
        assert self._qps >= slots
        assert self._rdma >= self.get_low_latency_rdma_size_hint(most, hidden, self.ranks, num_experts)
        parcels = [[] for _ in range(self.ranks)]
        for row, pick in (topk_idx >= 0).nonzero().tolist():
            rank, slot = divmod(int(topk_idx[row, pick]), slots)
            parcels[rank].append((slot, row, x[row].clone()))
        padded, counts = _rubbish((slots, most * self.ranks, hidden), x.dtype), _rubbish((slots,), torch.int32)
        sources = defaultdict(list)

        def take_in(parcels):
            counts.zero_()
            for rank, parcel in reversed(list(enumerate(parcels))):  # in no promised order
                for slot, row, values in parcel:
                    sources[rank].append((slot, int(counts[slot]), row))
                    padded[slot, counts[slot]] = values
                    counts[slot] += 1

        return padded, counts, (sources, padded.shape), None, self._send_early(parcels, take_in)

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, *, return_recv_hook=False):
        _expect(x, torch.bfloat16, 3), _expect(topk_idx, topk_idx_t), _expect(topk_weights, torch.float32)
        sources, shape = handle
        assert return_recv_hook
        assert x.shape == shape
        parcels = [
            {(self.rank * len(x) + slot, row): x[slot, place].clone() for slot, place, row in sources[rank]}
            for rank in range(self.ranks)
        ]
        combined = _rubbish((len(topk_idx), x.shape[2]), x.dtype)

        def take_in(parcels):
            results = {key: values for parcel in parcels for key, values in parcel.items()}
            total = torch.zeros(combined.shape)
            for row, pick in (topk_idx >= 0).nonzero().tolist():
                total[row] += topk_weights[row, pick] * results[int(topk_idx[row, pick]), row].float()
            combined.copy_(total)

        return combined, None, self._send_early(parcels, take_in)
