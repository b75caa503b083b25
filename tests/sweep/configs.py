"""Shrinks any model's default config, by rules on the names of its fields."""

import copy
import dataclasses
import re
from typing import Any

import transformers
from sweep.quirks import CORRECTIONS

VOCAB = 211  # prime, so that it equals no other size
PLAIN_TOKENS = range(5, 100)  # batches draw from these, and special tokens are moved above them
PATCHES = 4  # along a side of an image

Fields = dict[str, Any]

_DEPTH = r"num_hidden_layers|n_layers?|num_layers|depth|(num_)?(en|de)coder_layers|num_global_layers|num_blocks"
_WIDTH = (
    r"hidden_size|d_model|n_embd|(emb|embed|embedding|hidden|projection|(vision_)?output|word_embed_proj)_dim|dim"
    r"|embedding_size|lru_width|attention_hidden_size|projector_(in|out)put_dim|output_proj_dims"
    r"|hidden_size_global|(mm|shape|pronunciation)_embed_dim|adapter_(in_dim|out_dim|input_size)"
    r"|(out|output|text|vision|encoder|projector|projection|cross_attention|input)"
    r"_(hidden_size|embedding_size|embed_dim)"
)
_HEADS = r"(num_|n_)(attention_|query_)?heads?|(num_)?((en|de)coder_)?attention_heads|swa_num_attention_heads"
_KV_HEADS = r"(swa_)?num_(global_)?(key_value|kv)_heads|kv_n_heads|num_query_groups"
_HEAD_DIM = r"(swa_|global_|attention_|index_|qk_(no|ro)pe_)?(v_)?head_dim|d_head|dim_head|d_kv|kv_channels"
_FFN = r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size).*|d_?ff|[nd]_inner|dim_ff|(mlp|block_ff)_dim"
_EXPERTS = r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num"
_TOP_K = r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|experts_per_token"
_CAPS = {
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input|laurel_rank|adapter_rank": 16,
    r"mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size|linear_(key_|value_)?head_dim": 16,
    rf"linear_num_(key_|value_)?heads|index_n(um)?_heads|o_groups|{_TOP_K}": 2,
    r"n_groups?|num_expert_group|topk_group|mamba_n_groups": 1,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len|position_embedding_size|shape_vocab_size|.*_group_vocab": 1024,
    r"mm_tokens_per_image|num_query_tokens|image_seq_length": PATCHES,
    r"pooling_kernel_size": 2,
    r"base_channels|codebook_size|num_embeddings": 32,  # of an image's tokenizer
}


@dataclasses.dataclass(frozen=True)
class Heads:
    size: int
    count: int
    shared: int  # key and value heads


# Tried in this order. The wide ones fit the default sections of multimodal rotary.
HEADS = Heads(16, 4, 2), Heads(16, 4, 4), Heads(128, 2, 1), Heads(64, 2, 2), Heads(256, 2, 1)


def shrink(config: Any, heads: Heads, tokens: dict[int, int]) -> Fields:
    """The arguments for a small version of `config`. `tokens` collects where special tokens have moved."""
    fields = config.to_dict()
    for key in ("transformers_version", "_name_or_path", "architectures"):
        fields.pop(key, None)
    if fields.pop("per_layer_config", None):  # keyed by layer, so let the config derive it again
        fields["global_head_dim"] = 2 * heads.size
    depth = _depth(config, fields)
    layers = _layers_to_keep(fields, depth)
    sizes = _sizes(heads, latent="qk_rope_head_dim" in fields and "kv_lora_rank" in fields)

    def small(key: str, value: Any) -> Any:
        if type(value) is int and value > 0 and re.fullmatch(_DEPTH, key):
            return len(layers) if value == depth else min(value, 2)
        if type(value) is int and re.search(r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$", key):
            return value if value < PLAIN_TOKENS.start else tokens.setdefault(value, PLAIN_TOKENS.stop + len(tokens))
        return _resized(key, _sharpened(key, value), sizes)

    for key, value in fields.items():
        if isinstance(value, dict) and isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            fields[key] = shrink(part, heads, tokens)
        elif isinstance(value, (list, tuple)):
            kept = [value[layer] for layer in layers] if len(value) == depth > 2 else value
            fields[key] = [small(key, item) for item in kept]
        elif value is None and re.fullmatch(
            rf"num_key_value_heads|head_dim|moe_intermediate_size|{_EXPERTS}|{_TOP_K}", key
        ):
            fields[key] = heads.count if key == "num_key_value_heads" else _resized(key, 2, sizes)
        else:
            fields[key] = small(key, value)

    if type(fields.get("image_size")) is type(fields.get("patch_size")) is int:
        fields["image_size"] = PATCHES * fields["patch_size"]
    if "image_grid_pinpoints" in fields:
        fields["image_grid_pinpoints"] = [[fields["vision_config"]["image_size"]] * 2]
    for key in ("image_token_id", "image_token_index"):
        if key in fields and fields[key] is None and "vision_config" in fields:
            fields[key] = VOCAB - 1
    if "output_router_logits" in fields and "router_aux_loss_coef" in fields:
        fields["router_aux_loss_coef"] = 0.1
    correction = CORRECTIONS.get(config.model_type, {})
    return fields | copy.deepcopy(correction(fields) if callable(correction) else correction)


def _depth(config: Any, fields: Fields) -> int:
    named = (value for key, value in fields.items() if re.fullmatch(_DEPTH, key) and type(value) is int)
    depth = getattr(config, "num_hidden_layers", None) or max(named, default=0)
    return depth if type(depth) is int else 0


def _layers_to_keep(fields: Fields, depth: int) -> list[int]:
    """The first layer of each kind, and at least two."""
    columns = [value for value in fields.values() if isinstance(value, (list, tuple)) and len(value) == depth]
    first: dict[str, int] = {}
    for layer in range(depth):
        first.setdefault(repr([column[layer] for column in columns]), layer)
    return list(first.values())[:5] if len(first) > 1 else list(range(min(depth, 2)))


def _sizes(heads: Heads, latent: bool) -> dict[str, int]:
    width = heads.size * heads.count
    return {
        r"(text_|src_|tgt_|decoder_)?vocab_size(_per_layer_input)?": VOCAB,
        r"unpadded_vocab_size": VOCAB - 7,
        _WIDTH: width,
        _HEADS: heads.count,
        _KV_HEADS: heads.count if latent else heads.shared,
        _HEAD_DIM: heads.size,
        r"rotary_dim": heads.size // 2,
        r"qk_head_dim": 2 * heads.size,
        _FFN: 48,
        _EXPERTS: 4,
        r"mamba_d_ssm": 2 * width,
        r"mamba_(n|num)_heads|n_mamba_heads": 2 * heads.count,
        r"mamba_(d_head|head_?dim)": heads.size,
    }


def _resized(key: str, value: Any, sizes: dict[str, int]) -> Any:
    if type(value) is not int or value <= 0:
        return value
    for pattern, size in sizes.items():
        if re.fullmatch(pattern, key):
            return size
    return next((min(value, cap) for pattern, cap in _CAPS.items() if re.fullmatch(pattern, key)), value)


def _sharpened(key: str, value: Any) -> Any:
    """Makes a setting matter, so that a patch which drops it changes the step."""
    if key in ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier") and value == 1:
        return 0.5
    if re.search(r"(final|output)_logit_soft_?cap|logits_soft_cap", key) and value:
        return 1.5  # the usual 30 does nothing to logits this small
    if "layerdrop" in key and isinstance(value, float):
        return 0.0  # a dropped layer would go unchecked
    return value
