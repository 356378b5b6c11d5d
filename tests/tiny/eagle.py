"""A random EAGLE3 head for a tiny model, and a plain statement of what it computes."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.tiny.shared import HIDDEN, VOCABULARY, draw

HEADS, KV_HEADS, DIM, INNER, DRAFT_VOCABULARY, EPS, THETA = 4, 2, 12, 80, 200, 1e-3, 100.0
LAYER = {
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": DIM,
    "num_hidden_layers": 1,
    "rms_norm_eps": EPS,
    "rope_theta": THETA,
    "vocab_size": VOCABULARY,
}


def weights():
    matrices = {
        "fc": (HIDDEN, 3 * HIDDEN),
        "lm_head": (DRAFT_VOCABULARY, HIDDEN),
        "midlayer.self_attn.q_proj": (HEADS * DIM, 2 * HIDDEN),
        "midlayer.self_attn.k_proj": (KV_HEADS * DIM, 2 * HIDDEN),
        "midlayer.self_attn.v_proj": (KV_HEADS * DIM, 2 * HIDDEN),
        "midlayer.self_attn.o_proj": (HIDDEN, HEADS * DIM),
        "midlayer.mlp.gate_proj": (INNER, HIDDEN),
        "midlayer.mlp.up_proj": (INNER, HIDDEN),
        "midlayer.mlp.down_proj": (HIDDEN, INNER),
    }
    norms = ["norm", *(f"midlayer.{name}" for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm"))]
    tensors = {f"{name}.weight": 2 * draw(name, shape, 0) / shape[1] ** 0.5 for name, shape in matrices.items()}
    tensors |= {f"{name}.weight": 1 + 0.2 * draw(name, (HIDDEN,), 0) for name in norms}
    kept = draw("kept", (VOCABULARY,), 0).argsort()[:DRAFT_VOCABULARY].sort().values
    return tensors | {"d2t": kept - torch.arange(DRAFT_VOCABULARY), "t2d": torch.isin(torch.arange(VOCABULARY), kept)}


def build(folder, *, speculators=False, torch_file=False, layer=None, edit=None, **changes):
    folder.mkdir(exist_ok=True)
    tensors, config = weights(), {"draft_vocab_size": DRAFT_VOCABULARY, **changes}
    if speculators:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER | (layer or {}), **config}
        tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
        tensors["embed_tokens.weight"] = torch.zeros(VOCABULARY, HIDDEN)
    else:
        config = {"architectures": ["LlamaForCausalLMEagle3"], **LAYER, **(layer or {}), **config}
    tensors |= edit or {}
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors, folder / "pytorch_model.bin") if torch_file else save_file(
        tensors, folder / "model.safetensors"
    )
    return str(folder)


def draft_logits(tapped, embedded, positions, axes=None, norm_before_residual=False):
    """Row i of `embedded` is that of the token after row i of `tapped`. Its further rows are drafts, each of which
    takes the state that the row before it gave. `positions` is [axes, rows]. Gives the logits of every row.

    With plain options and heads of 16, this is within 3e-6 of `Model` in SafeAILab/EAGLE's eagle/model/cnets.py.
    """
    w = {name.removeprefix("midlayer.").removesuffix(".weight"): tensor for name, tensor in weights().items()}
    angles = positions[axes or [0] * (DIM // 2)].T * THETA ** -(torch.arange(0, DIM, 2) / DIM)

    def norm(x, name):
        return F.rms_norm(x, [HIDDEN], w[name], EPS)

    def turned(x):
        (a, b), cos, sin = x.chunk(2, dim=2), angles[: x.shape[1]].cos(), angles[: x.shape[1]].sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)

    def layer(states):
        x = torch.cat([norm(embedded[: len(states)], "input_layernorm"), norm(states, "hidden_norm")], dim=1)
        q, k, v = ((x @ w[f"self_attn.{name}_proj"].T).view(len(x), -1, DIM).transpose(0, 1) for name in "qkv")
        attended = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        x = norm(states, "hidden_norm") if norm_before_residual else states
        x = x + attended.transpose(0, 1).flatten(1) @ w["self_attn.o_proj"].T
        normed = norm(x, "post_attention_layernorm")
        return x + (F.silu(normed @ w["mlp.gate_proj"].T) * (normed @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T

    states = tapped @ w["fc"].T
    while len(states) < len(embedded):
        states = torch.cat([states, layer(states)[-1:]])
    return norm(layer(states), "norm") @ w["lm_head"].T
