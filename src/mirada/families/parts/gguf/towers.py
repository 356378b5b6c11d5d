"""The vision towers in an mmproj: SigLIP's and Qwen's."""

from collections.abc import Mapping

import numpy as np

from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.sources import SourceTable

QWEN_IMAGE = "<|image_pad|>"
VISUAL = "model.visual."

_SIGLIP_NAMES = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}
_SIGLIP_LAYER_NAMES = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_QWEN_LAYER_NAMES = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
# The published models' budgets, which no mmproj states.
_QWEN3_IMAGE_PIXELS = {"shortest_edge": 64 * 32**2, "longest_edge": 16384 * 32**2}
_QWEN3_VIDEO_PIXELS = {"shortest_edge": 4 * 32**2, "longest_edge": 24576 * 32**2}


def normalisation(projector: GgufFile) -> JsonObject:
    """An image processor's mean and standard deviation."""
    vision = projector.section("clip.vision")
    return {key: list(vision.per_channel(key, [])) for key in ("image_mean", "image_std")}


def mlp_width(projector: GgufFile) -> int:
    """Older files state the wrong one or none, so it is taken from a tensor."""
    return max(projector.shape("v.blk.0.ffn_up.weight"))


def siglip_config(projector: GgufFile) -> JsonObject:
    vision = projector.section("clip.vision")
    return {
        "hidden_size": vision.count("embedding_length"),
        "intermediate_size": mlp_width(projector),
        "num_hidden_layers": vision.count("block_count"),
        "num_attention_heads": vision.count("attention.head_count"),
        "image_size": vision.count("image_size"),
        "patch_size": vision.count("patch_size"),
        "layer_norm_eps": vision.positive("attention.layer_norm_epsilon"),
    }


def name_siglip(table: SourceTable, projector: GgufFile, under: str) -> None:
    table.rename(_SIGLIP_NAMES, under)
    table.rename_layers(_unswapped(_SIGLIP_LAYER_NAMES, projector), f"{under}encoder.layers.", "v.blk.")


def qwen_tower_config(projector: GgufFile) -> JsonObject:
    """What all generations share."""
    vision = projector.section("clip.vision")
    return {
        "depth": vision.count("block_count"),
        "num_heads": vision.count("attention.head_count"),
        "patch_size": vision.count("patch_size"),
        "spatial_merge_size": vision.count("spatial_merge_size", 2),
    }


def name_qwen_tower(table: SourceTable, projector: GgufFile, mlp: Mapping[str, str], merger: tuple[str, ...]) -> None:
    """`merger` has the names of its norm and its two linear maps."""
    for query in table.stored_with(".attn_q."):
        if query.startswith("v.blk."):
            parts = [table.take(query.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            _, _, layer, _, last = query.split(".", 4)
            table.put(f"{VISUAL}blocks.{layer}.attn.qkv.{last}", *parts)
    table.rename_layers(_unswapped({**_QWEN_LAYER_NAMES, **mlp}, projector), f"{VISUAL}blocks.", "v.blk.")
    table.rename(dict(zip(("v.post_ln", "mm.0", "mm.2"), merger, strict=True)), f"{VISUAL}merger.")

    # The convolution over two frames is stored as one for each frame.
    frames = [table.take("v.patch_embd.weight"), table.take("v.patch_embd.weight.1")]
    shape = frames[0].shape
    convolution = f"{VISUAL}patch_embed.proj.weight"
    table.put(convolution, *frames)
    table.restore(convolution, lambda stored: np.stack(np.split(stored, 2), axis=2), (*shape[:2], 2, *shape[2:]))
    table.rename({"v.patch_embd.bias": "patch_embed.proj.bias", "v.position_embd": "pos_embed"}, VISUAL)


def deepstack_layers(projector: GgufFile) -> list[int]:
    """The tower's layers that have a merger of their own."""
    layers = range(len(projector.tensors))
    return [layer for layer in layers if f"v.deepstack.{layer}.fc1.weight" in projector.tensors]


def qwen3_tower_config(projector: GgufFile) -> JsonObject:
    vision = projector.section("clip.vision")
    return qwen_tower_config(projector) | {
        "hidden_size": vision.count("embedding_length"),
        "intermediate_size": mlp_width(projector),
        "out_hidden_size": vision.count("projection_dim"),
        "num_position_embeddings": projector.shape("v.position_embd.weight")[0],
        "deepstack_visual_indexes": deepstack_layers(projector),
    }


def qwen3_processors(projector: GgufFile) -> dict[str, JsonObject]:
    pixels = normalisation(projector)
    return {
        "preprocessor_config.json": pixels | {"size": _QWEN3_IMAGE_PIXELS},
        "video_preprocessor_config.json": pixels | {"size": _QWEN3_VIDEO_PIXELS},
    }


def name_qwen3_tower(table: SourceTable, projector: GgufFile, deepstack: tuple[int, ...]) -> None:
    """The mergers of the `deepstack` layers are numbered in that order."""
    mlp = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    name_qwen_tower(table, projector, mlp, ("norm", "linear_fc1", "linear_fc2"))
    for index, layer in enumerate(deepstack):
        names = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        table.rename(names, f"{VISUAL}deepstack_merger_list.{index}.", f"v.deepstack.{layer}.")


def _unswapped(names: Mapping[str, str], projector: GgufFile) -> Mapping[str, str]:
    """Older converters called an MLP's first matrix `down`, and its second `up`. Its shape shows which did."""
    if projector.shape("v.blk.0.ffn_up.weight")[-1] == projector.metadata.count("clip.vision.embedding_length"):
        return names
    return {**names, "ffn_up": names["ffn_down"], "ffn_down": names["ffn_up"]}
