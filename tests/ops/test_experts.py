"""Routing and the fused experts: each back end against a plain statement, one row and one expert at a time."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import Expert, Projection, Router, Routing
from mirada.ops.reference import ReferenceOps

NATIVE = list(itertools.product(instruction_sets(), ("float32", "int16")))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[*NATIVE, None], ids=str)
def ops(request):
    if request.param is None:
        return ReferenceOps(torch.device("cpu"), torch.float32)
    return CpuOps(request.param[0], 2, request.param[1])


def make_experts(count, width, hidden):
    def matrix(outputs, inputs):
        return Projection(torch.randn(outputs, inputs) / math.sqrt(inputs))

    return [Expert(matrix(hidden, width), matrix(hidden, width), matrix(width, hidden)) for _ in range(count)]


def mixed(ops, packed, x, logits, per_row):
    return ops.experts(x, packed, "silu", ops.route(logits, Router(per_row, True)), torch.zeros_like(x))


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("experts", "per_row"), [(1, 1), (6, 2), (7, 7), (128, 8)])
def test_routing(ops, experts, per_row, renormalise):
    logits = 3 * torch.randn(300, experts)
    chosen, weights = ops.route(logits, Router(per_row, renormalise))
    for row, picked, shares in zip(logits.tolist(), chosen.tolist(), weights.tolist(), strict=True):
        best = sorted(range(experts), key=row.__getitem__, reverse=True)[:per_row]
        total = sum(math.exp(row[expert]) for expert in (best if renormalise else range(experts)))
        assert picked == best
        assert shares == pytest.approx([math.exp(row[expert]) / total for expert in best], rel=1e-5)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_bias_changes_the_choice_but_not_the_weights(ops, sigmoid):
    logits, bias = torch.randn(50, 11), torch.randn(11) / 4
    chosen, weights = ops.route(logits, Router(3, True, sigmoid, bias, 2.5))
    for row, picked, shares in zip(logits.tolist(), chosen.tolist(), weights.tolist(), strict=True):
        scores = [1 / (1 + math.exp(-x)) if sigmoid else math.exp(x) / sum(map(math.exp, row)) for x in row]
        best = sorted(range(11), key=lambda expert: -scores[expert] - bias[expert])[:3]
        assert picked == best
        assert shares == pytest.approx([2.5 * scores[e] / sum(scores[e] for e in best) for e in best], rel=1e-5)


@pytest.mark.parametrize("flags", [[1, 0, 0, 1, 0], [0] * 5])
def test_rows_that_are_not_wanted_get_nothing(ops, flags):
    packed, x, logits = ops.pack_experts(make_experts(4, 24, 16)), torch.randn(5, 24), torch.randn(5, 4)
    wanted = torch.tensor([flags, flags]).T.float().contiguous()[:, 1:]
    some = ops.experts(x, packed, "silu", ops.route(logits, Router(2, True), wanted), torch.zeros_like(x))
    torch.testing.assert_close(some, mixed(ops, packed, x, logits, 2) * wanted)


def test_routing_broken_logits_still_names_different_experts(ops):
    logits = torch.tensor([[math.nan] * 5, [math.inf, 0, 0, 0, 0], [-math.inf] * 5, [1e30, -1e30, 0, 0, 0]])
    for picked in ops.route(logits, Router(3, True)).chosen.tolist():
        assert len(set(picked) & set(range(5))) == 3


@pytest.mark.parametrize(
    ("rows", "count", "per_row", "width", "hidden"),
    [(0, 3, 2, 8, 8), (1, 1, 1, 1, 1), (1, 40, 8, 33, 17), (7, 5, 2, 64, 24), (230, 3, 2, 47, 130)],
)
def test_experts(ops, rows, count, per_row, width, hidden):
    experts, x, before = make_experts(count, width, hidden), torch.randn(rows, width), torch.randn(rows, width)
    routing = Routing(torch.rand(rows, count).topk(per_row).indices.int(), torch.rand(rows, per_row))
    expected = before.double()
    for row, place in itertools.product(range(rows), range(per_row)):
        gate, up, down = (part.weight.double() for part in experts[routing.chosen[row, place]])
        given = x[row].double()
        expected[row] += routing.weights[row, place] * (down @ (F.silu(gate @ given) * (up @ given)))
    target = before.clone()
    assert ops.experts(x, ops.pack_experts(iter(experts)), "silu", routing, target) is target
    # One integer product of unit-sized values is off by about sqrt(inputs / 6) / 46,000, and an expert has three.
    torch.testing.assert_close(target.double(), expected, rtol=0, atol=2e-3 if "integer" in ops.description else 1e-5)


@pytest.mark.parametrize("precision", ["float32", "int16", "int12", "int8", "int4"])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_a_row_has_the_same_bits_alone_in_a_batch_and_replayed(instruction_set, precision):
    experts, x, logits = make_experts(6, 70, 40), torch.randn(300, 70), torch.randn(300, 6)
    many, one = CpuOps(instruction_set, 3, precision), CpuOps(instruction_set, 1, precision)
    together, packed = mixed(many, many.pack_experts(experts), x, logits, 3), one.pack_experts(experts)
    row, scores, out = torch.empty(1, 70), torch.empty(1, 6), torch.empty(1, 70)
    replay = one.capture(lambda: one.experts(row, packed, "silu", one.route(scores, Router(3, True)), out))
    for index in range(0, 300, 23):  # the one recording is routed anew each time
        row.copy_(x[index]), scores.copy_(logits[index]), out.zero_()
        assert mixed(one, packed, row, scores, 3)[0].equal(together[index])
        assert replay()[0].equal(together[index])


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_bad_arguments_are_refused(instruction_set):
    ops = CpuOps(instruction_set, 2, "int16")
    packed, x = ops.pack_experts(make_experts(3, 8, 4)), torch.zeros(1, 8)
    for chosen, given in [([[4]], x), ([[-1]], x), ([[0], [0]], x), ([[0]], torch.zeros(1, 9))]:
        with pytest.raises(ValueError, match="experts: "):
            ops.experts(given, packed, "silu", Routing(torch.tensor(chosen).int(), torch.ones(1, 1)), x.clone())
    with pytest.raises(ValueError, match="route: "):
        ops.route(torch.zeros(1, 3), Router(4, True))
    with pytest.raises(ValueError, match="same sizes"):
        ops.pack_experts(make_experts(1, 8, 4) + make_experts(1, 8, 5))
