"""Writes tiny checkpoints as GGUF with the gguf package, whose own tables give the tensors' names."""

import json
import shutil

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

Kind = gguf.GGMLQuantizationType


def write(path, architecture, metadata, tensors, split=0):
    """`tensors` are arrays, or pairs of blocks and their type. `split` is the most tensors in one part."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (np.ascontiguousarray(tensor), None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, rows, columns, seed=0):
    """[rows, bytes]. The package cannot quantise to most types, but any bytes are blocks if their scales are finite."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (rows * columns // values, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks[~np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)] = 0
    return blocks.reshape(rows, -1)


class Converted:
    """A tiny SmolVLM or Qwen3-VL, as llama.cpp's converter would store it. Change it, and then `save` it."""

    def __init__(self, original):
        self.original = original
        self.config = json.loads((original / "config.json").read_text())
        self.weights = load_file(original / "model.safetensors")
        self.is_llama = self.config["model_type"] == "idefics3"
        self.architecture = "llama" if self.is_llama else "qwen3vl"
        self.metadata = {f"{self.architecture}.{key}": value for key, value in self._sizes().items()}
        self.metadata |= self._vocabulary()
        self.tower_metadata = self._tower_sizes()
        self.tensors = {}
        self.tower_tensors = {}
        self._stored_as = {}
        for name, weight in self.weights.items():
            if "vision_model" in name or "connector" in name or "visual" in name:
                self._add_to_tower(name, weight)
            else:
                self._add_to_decoder(name, weight)

    def quantise(self, kind_of, folder):
        """`kind_of` gives a matrix's type by its name. The folder gets the original with the weights that result."""
        weights = dict(self.weights)
        for name, stored in self._stored_as.items():
            if weights[name].ndim == 2:
                kind = kind_of(stored)
                self.tensors[stored] = gguf.quantize(self.tensors[stored], kind), kind
                weights[name] = gguf.dequantize(gguf.quantize(weights[name], kind), kind)
        shutil.copytree(self.original, folder)
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    def save(self, folder, name="tiny-F32.gguf", tower="mmproj-tiny-F32.gguf", split=0):
        folder.mkdir(exist_ok=True)
        if tower:
            write(folder / tower, "clip", self.tower_metadata, self.tower_tensors)
        return name and write(folder / name, self.architecture, self.metadata, self.tensors, split)

    def _add_to_decoder(self, name, weight):
        text = self.config["text_config"]
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, text["num_hidden_layers"])
        stored = names.get_name(name.replace("text_model.", "").replace("language_model.", ""), (".weight", ".bias"))
        if self.is_llama and ("attn_q" in stored or "attn_k" in stored):
            halves = weight.reshape(-1, 2, text["head_dim"] // 2, weight.shape[-1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        self.tensors[stored] = weight
        self._stored_as[name] = stored

    def _add_to_tower(self, name, weight):
        name = name.replace("model.visual", "visual")
        *_, part, last = name.split(".")
        if "deepstack" in name:
            layer = self.config["vision_config"]["deepstack_visual_indexes"][int(name.split(".")[2])]
            stored = f"v.deepstack.{layer}.{part.removeprefix('linear_')}.{last}"
        elif "merger" in name:
            stored = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[part] + f".{last}"
        else:
            stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8).get_name(name, (".weight", ".bias"))
        if weight.ndim == 5:
            self.tower_tensors[f"{stored}.1"] = weight[:, :, 1]
            weight = weight[:, :, 0]
        self.tower_tensors[stored] = weight

    def _sizes(self):
        text = self.config["text_config"]
        sections = text["rope_parameters"].get("mrope_section")
        return {
            "block_count": text["num_hidden_layers"],
            "context_length": text["max_position_embeddings"],
            "embedding_length": text["hidden_size"],
            "feed_forward_length": text["intermediate_size"],
            "attention.head_count": text["num_attention_heads"],
            "attention.head_count_kv": text["num_key_value_heads"],
            "attention.key_length": text["head_dim"],
            "attention.layer_norm_rms_epsilon": text["rms_norm_eps"],
            "rope.freq_base": text["rope_parameters"]["rope_theta"],
            "rope.dimension_sections": sections and [*sections, 0],
            "n_deepstack_layers": len(self.config["vision_config"].get("deepstack_visual_indexes", ())),
        }

    def _vocabulary(self):
        tokenizer = Tokenizer.from_file(str(self.original / "tokenizer.json"))
        tokens = [tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size())]
        kinds = [3 if index in tokenizer.get_added_tokens_decoder() else 1 for index in range(len(tokens))]
        unused = [f"[PAD{index}]" for index in range(len(tokens), self.config["text_config"]["vocab_size"])]
        return {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": tokens + unused,
            "tokenizer.ggml.token_type": kinds + [5] * len(unused),
            "tokenizer.ggml.eos_token_id": self.config["text_config"]["eos_token_id"],
            "tokenizer.chat_template": (self.original / "chat_template.jinja").read_text(),
        }

    def _tower_sizes(self):
        vision = self.config["vision_config"]
        pixels = json.loads((self.original / "processor_config.json").read_text())["image_processor"]
        sizes = {
            "projection_dim": self.config["text_config"]["hidden_size"],
            "embedding_length": vision["hidden_size"],
            "block_count": vision.get("num_hidden_layers") or vision["depth"],
            "attention.head_count": vision.get("num_attention_heads") or vision["num_heads"],
            "attention.layer_norm_epsilon": vision.get("layer_norm_eps"),
            "image_size": vision.get("image_size"),
            "patch_size": vision["patch_size"],
            "projector.scale_factor": self.config.get("scale_factor"),
            "preproc_image_size": pixels["size"]["longest_edge"],
            "image_mean": pixels["image_mean"],
            "image_std": pixels["image_std"],
        }
        kind = "idefics3" if self.is_llama else "qwen3vl_merger"
        return {"clip.projector_type": kind} | {f"clip.vision.{key}": value for key, value in sizes.items()}
