"""Trains an EAGLE3 head on what collect.py has kept, in plain PyTorch, for a Llama-like model with tied embeddings.

    python examples/eagle3/train.py HuggingFaceTB/SmolLM2-135M-Instruct talks head --minutes 35
    mirada ask "..." --model ... --speculative-config '{"method": "eagle3", "model": "head"}'

The head learns the model's whole distribution. Its output layer is the model's own, cut to the commonest tokens and
frozen, which leaves less to learn from so little text.
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weight_files import weight_files

DRAFT_VOCABULARY, TOKENS_PER_UPDATE, RATE, HELD_OUT = 6144, 2500, 0.02, 40
SECOND_DRAFT_FROM = 0.6  # of the time: from then on it also learns to go on from its own state

Talk = tuple[Tensor, Tensor]


class Head(nn.Module):
    def __init__(self, config: dict) -> None:
        super().__init__()
        width, hidden, self.dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        kv = config["num_key_value_heads"] * self.dim
        sizes = {"q": (2 * width, width), "k": (2 * width, kv), "v": (2 * width, kv), "o": (width, width)}
        mlp = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        self.fc, self.midlayer = nn.Linear(3 * width, width, bias=False), nn.ModuleDict()
        for part, shapes in (("self_attn", sizes), ("mlp", mlp)):
            self.midlayer[part] = nn.ModuleDict({f"{n}_proj": nn.Linear(*s, bias=False) for n, s in shapes.items()})
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            self.midlayer[name] = nn.RMSNorm(width, config["rms_norm_eps"])
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.rates = config["rope_theta"] ** -(torch.arange(0, self.dim, 2) / self.dim)

    def forward(self, state: Tensor, embedded: Tensor, first: Talk | None = None) -> tuple[Tensor, Talk]:
        """For a second draft, row i sees the `first` draft's keys and values up to i, and then its own."""
        layer, attention, rows = self.midlayer, self.midlayer.self_attn, len(state)
        x = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(state)], dim=1)
        q, k, v = (attention[f"{n}_proj"](x).view(rows, -1, self.dim).transpose(0, 1) for n in "qkv")
        turn = torch.polar(torch.ones(()), (torch.arange(rows) + bool(first))[:, None] * self.rates)
        q, k = (torch.view_as_real(torch.complex(*y.chunk(2, dim=2)) * turn).flatten(2) for y in (q, k))
        seen = torch.ones(rows, rows, dtype=torch.bool).tril()
        if first:
            k, v = (torch.cat([old[:, :rows], new], dim=1) for old, new in zip(first, (k, v), strict=True))
            seen = torch.cat([seen, torch.eye(rows, dtype=torch.bool)], dim=1)
        attended = F.scaled_dot_product_attention(q[None], k[None], v[None], seen, enable_gqa=True)[0]
        state = state + attention.o_proj(attended.transpose(0, 1).flatten(1))
        x = layer.post_attention_layernorm(state)
        return state + layer.mlp.down_proj(F.silu(layer.mlp.gate_proj(x)) * layer.mlp.up_proj(x)), (k, v)


def orthogonal(gradient: Tensor) -> Tensor:
    """Muon's step, by Newton-Schulz. torch's own works in bfloat16, which is very slow on most CPUs."""
    x = gradient / (gradient.norm() + 1e-12)
    x = x.T if len(x) > x.shape[1] else x
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x if x.shape == gradient.shape else x.T


def read_talks(folder: Path) -> list[Talk]:
    talks: list[Talk] = []
    for file in map(load_file, sorted(folder.glob("*.safetensors"))):
        lengths = file["lengths"].tolist()
        talks += zip(file["ids"].split([n + 1 for n in lengths]), file["states"].split(lengths), strict=True)
    return talks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("talks", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, default=35, help="of work on all cores")
    arguments = parser.parse_args()
    checkpoint, talks = Checkpoint(arguments.model), read_talks(arguments.talks)
    target = {name: tensor for file in weight_files(checkpoint) for name, tensor in load_file(file).items()}
    embedding, final_gain = (target[f"model.{name}.weight"].float() for name in ("embed_tokens", "norm"))
    counts = torch.cat([ids for ids, _ in talks]).bincount(minlength=len(embedding))
    kept, width = counts.topk(min(DRAFT_VOCABULARY, len(counts))).indices.sort().values, embedding.shape[1]
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "rms_norm_eps")
    config = {name: checkpoint.config.get(name) for name in (*names, "vocab_size", "max_position_embeddings")}
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": len(kept)}
    config["rope_theta"] = checkpoint.config.get("rope_theta", 10_000.0)
    config["head_dim"] = width // config["num_attention_heads"]
    head, output = Head(config), embedding[kept]
    head.norm.weight.data = final_gain / 4
    # States differ in size by hundreds of times, and a talk's first token has far larger ones still.
    spread = torch.cat([states[1:, : 3 * width] for _, states in talks[:200]]).float().square().mean(dim=0).sqrt()

    def losses(talk: Talk, drafts: int) -> list[tuple[Tensor, Tensor]]:
        """For each draft, its summed loss and how often its likeliest token is the model's next."""
        ids, states = talk[0], talk[1].float()
        wanted = (F.rms_norm(states[1:, 3 * width :], [width], final_gain, config["rms_norm_eps"]) @ output.T).softmax(
            1
        )
        state, first, results = head.fc(states[:-1, : 3 * width] / spread), None, []
        for draft in range(drafts):
            state, first = head(state[: len(wanted) - draft], embedding[ids[1 + draft : -1]], first)
            logits = head.norm(state) @ output.T
            right = kept[logits.argmax(dim=1)] == ids[2 + draft :]
            results.append((F.cross_entropy(logits, wanted[draft:], reduction="sum"), right[len(right) // 3 :]))
        return results

    held_out, talks = talks[:HELD_OUT], talks[HELD_OUT:] or talks
    momenta = {weight: torch.zeros_like(weight) for weight in head.parameters() if weight.ndim == 2}
    adam = torch.optim.Adam([weight for weight in head.parameters() if weight.ndim == 1])
    budget, started, queue, updates = 60 * arguments.minutes * torch.get_num_threads(), time.process_time(), [], 0
    while (progress := (time.process_time() - started) / budget) < 1:
        tokens, updates = 0, updates + 1
        while tokens < TOKENS_PER_UPDATE:
            queue = queue or random.sample(talks, len(talks))
            tokens += len(queue[-1][1])
            results = losses(queue.pop(), 1 + (progress > SECOND_DRAFT_FROM))
            (sum(loss * 0.6**draft for draft, (loss, _) in enumerate(results)) / TOKENS_PER_UPDATE).backward()
        rate = adam.param_groups[0]["lr"] = RATE * min(updates / 20, 1 - progress)
        adam.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                step = orthogonal(weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9))
                weight.mul_(1 - 0.1 * rate).sub_(step, alpha=rate * max(1, len(weight) / weight.shape[1]) ** 0.5)
            if updates % 50 == 0:
                rights = zip(*(losses(talk, 2) for talk in held_out), strict=True)
                shares = [f"{torch.cat([right for _, right in draft]).float().mean():.1%}" for draft in rights]
                print(f"{progress:4.0%}  update {updates}  held-out drafts that are right: {shares}", flush=True)
        head.zero_grad()

    tensors = head.state_dict() | {"fc.weight": head.fc.weight.data / spread, "lm_head.weight": output}
    arguments.output.mkdir(exist_ok=True)
    save_file(tensors | {"d2t": kept - torch.arange(len(kept))}, arguments.output / "model.safetensors")
    (arguments.output / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
