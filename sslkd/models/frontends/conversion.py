"""Converts the weights of a transformers checkpoint to the names of `TransformerLayer` and `WhisperLayers`."""

from typing import Any

import numpy as np

from sslkd.models.frontends.pretrained import Encoder
from sslkd.models.frontends.transformer import LayerShape

# The models whose layers are plain attention. WavLM and the Conformers have relative positions or convolutions.
_PLAIN_WAVEFORM_MODELS = ("wav2vec2", "hubert", "data2vec-audio", "unispeech", "unispeech-sat")
_WHISPER_MODULES = {
    "attention_norm": ["self_attn_layer_norm"],
    "query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention_output": ["self_attn.out_proj"],
    "feed_forward_norm": ["final_layer_norm"],
    "expand": ["fc1"],
    "contract": ["fc2"],
}
_WAVEFORM_MODULES = {
    "attention_norm": ["layer_norm"],
    "query_key_value": ["attention.q_proj", "attention.k_proj", "attention.v_proj"],
    "attention_output": ["attention.out_proj"],
    "feed_forward_norm": ["final_layer_norm"],
    "expand": ["feed_forward.intermediate_dense"],
    "contract": ["feed_forward.output_dense"],
}


def find_layer_shape(config: Any) -> LayerShape | None:
    """Return the shape of the layers of the model with this `config`, or None if `TransformerLayer` differs."""
    if config.model_type == "whisper" and config.activation_function == "gelu":
        return LayerShape(config.d_model, config.encoder_attention_heads, config.encoder_ffn_dim, True)
    if config.model_type in _PLAIN_WAVEFORM_MODELS and config.hidden_act == "gelu":
        if getattr(config, "adapter_attn_dim", None) or config.layer_norm_eps != 1e-5:
            return None
        norm_first = getattr(config, "do_stable_layer_norm", False)
        return LayerShape(config.hidden_size, config.num_attention_heads, config.intermediate_size, norm_first)
    return None


def convert_layers(encoder: Encoder, start_index: int, layer_count: int) -> dict[str, np.ndarray]:
    """Return the weights of `layer_count` layers from `start_index`, renumbered from 0."""
    arrays = {}
    for index, layer in enumerate(encoder.transformer.layers[start_index : start_index + layer_count]):
        for name, source_names in (_WHISPER_MODULES if encoder.is_whisper else _WAVEFORM_MODULES).items():
            modules = [layer.get_submodule(source_name) for source_name in source_names]
            # Whisper's key projection has no bias.
            biases = [part.weight.new_zeros(len(part.weight)) if part.bias is None else part.bias for part in modules]
            arrays[f"layers.{index}.{name}.weight"] = np.concatenate([part.weight.cpu().numpy() for part in modules])
            arrays[f"layers.{index}.{name}.bias"] = np.concatenate([bias.cpu().numpy() for bias in biases])
    return arrays


def convert_whisper(encoder: Encoder, layer_count: int) -> dict[str, np.ndarray]:
    """Return the arrays of `WhisperLayers` with the lowest `layer_count` layers."""
    weights = encoder.transformer.state_dict()
    arrays = {name: tensor.cpu().numpy() for name, tensor in weights.items() if name.startswith("conv")}
    arrays["positions"] = weights["embed_positions.weight"].cpu().numpy()
    arrays["mel_filters"] = np.ascontiguousarray(encoder.extractor.mel_filters.T, np.float32)
    return arrays | convert_layers(encoder, 0, layer_count)
