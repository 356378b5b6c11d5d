"""The decoder of Gemma 3n in GGUF."""

from statistics import NormalDist

from mirada.checkpoint.formats.gguf.conversion import Conversion, JsonObject
from mirada.checkpoint.formats.gguf.sources import SourceTable
from mirada.families.parts.gguf.gemma import STATED_KEYS, gemma_config, layer_types, name_with_per_layer_embeddings

_OWN_LAYER_NAMES = {
    "altup_correct_scale.weight": "altup.correct_output_scale",
    "altup_correct_coef": "altup.correction_coefs",
    "altup_predict_coef": "altup.prediction_coefs",
    "altup_router": "altup.modality_router",
    "altup_router_norm": "altup.router_norm",
    "laurel_l": "laurel.linear_left",
    "laurel_r": "laurel.linear_right",
    "laurel_post_norm": "laurel.post_laurel_norm",
}
_STACKS = {"altup_proj.weight": "altup_projections", "altup_unembd_proj.weight": "altup_unembed_projections"}


class Gemma3nConversion(Conversion):
    model_types = ("gemma3n", "gemma3n_text")
    why_no_projector = "the mmproj of Gemma 3n is not supported"
    end_tokens = ("<eos>", "<end_of_turn>")
    stated_keys = (*STATED_KEYS, "vocab_size_per_layer_input")

    def text_config(self) -> JsonObject:
        sizes = self.sizes
        config = gemma_config(self.model, "Gemma3nForCausalLM", "gemma3n_text")
        # The file has each layer's cutoff, in standard deviations, for the share of gates that are below it.
        cutoffs = sizes.get("activation_sparsity_scale")
        sizes.require(isinstance(cutoffs, list), "activation_sparsity_scale", "a number for each layer")
        return config | {
            "intermediate_size": sizes.get("feed_forward_length"),
            "layer_types": layer_types(sizes),
            "activation_sparsity_pattern": [round(NormalDist().cdf(cutoff), 6) for cutoff in cutoffs],
            "num_kv_shared_layers": int(sizes.number("attention.shared_kv_layers")),  # Early files have a float.
            "altup_active_idx": sizes.get("altup.active_idx"),
            "altup_num_inputs": sizes.count("altup.num_inputs"),
            "laurel_rank": self.model.shape("blk.0.laurel_l.weight")[0],
            "hidden_size_per_layer_input": sizes.count("embedding_length_per_layer_input"),
            "vocab_size_per_layer_input": self.model.shape("per_layer_token_embd.weight")[0],
        }

    def name_decoder(self, table: SourceTable, sees: bool) -> None:
        for stored, name in _STACKS.items():
            stack = table.take(stored)
            for index in range(stack.shape[0]):
                table.put(f"model.{name}.{index}.weight", stack.at(index))
        name_with_per_layer_embeddings(table, self.text_config(), "model", _OWN_LAYER_NAMES)
