"""Published architectures, to be built with random weights and no download."""

from typing import Any

import torch

_LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_3_8B = {**_LLAMA_3, "hidden_size": 4096, "intermediate_size": 14336}

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
    "Llama-3.2-1B": {
        **_LLAMA_3,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "Llama-3-8B": {**_LLAMA_3_8B, "num_hidden_layers": 32},
    "Llama-3-8B-16-layers": {**_LLAMA_3_8B, "num_hidden_layers": 16},
    "Qwen3-30B-A3B-4-layers": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "experts_implementation": "grouped_mm",  # what transformers trains with by default
    },
    "Gemma-3-1B": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,  # in five layers of six
        "tie_word_embeddings": True,
    },
    "gpt-oss-20b-4-layers": {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,  # in every other layer
        "max_position_embeddings": 131072,  # which its rotary scaling must agree with
        "experts_implementation": "grouped_mm",
        "attn_implementation": "eager",  # SDPA has no sinks
    },
    "Qwen3.5-2B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,  # three of four are gated delta nets
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "partial_rotary_factor": 0.25,
        "tie_word_embeddings": True,
    },
    "Nemotron-H-8B-5-layers": {
        "model_type": "nemotron_h",
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "hybrid_override_pattern": "M-M*-",  # Mamba-2, MLPs and attention
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
    },
}
# One layer of each kind, where two layers of the whole model would not have them.
_SHALLOW: dict[str, dict[str, Any]] = {
    "Qwen3.5-2B": {"layer_types": ["linear_attention", "full_attention"]},
    "Nemotron-H-8B-5-layers": {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3},
}


def enable_checkpointing(model: Any) -> None:
    """Recent releases of transformers have renamed the method, and warn at its old name."""
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()


def build_model(name: str, device: torch.device | str, dtype: torch.dtype, shallow: bool = False) -> torch.nn.Module:
    """The named architecture, in training mode. If `shallow`, it has few layers, which run the kernels of them all."""
    import transformers

    if name not in ARCHITECTURES:
        raise ValueError(f"the architecture is {name!r}; expected one of {list(ARCHITECTURES)}")
    settings = {"max_position_embeddings": 8192, "use_cache": False, **ARCHITECTURES[name]}
    attention = settings.pop("attn_implementation", "sdpa")
    if shallow:
        settings |= {"num_hidden_layers": 2, **_SHALLOW.get(name, {})}
        if has_windows(name):
            settings["layer_types"] = ["sliding_attention", "full_attention"]
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).train()


def has_recurrences(name: str) -> bool:
    return has_delta_nets(name) or "ssm_state_size" in ARCHITECTURES[name]


def has_delta_nets(name: str) -> bool:
    return "linear_key_head_dim" in ARCHITECTURES[name]


def has_windows(name: str) -> bool:
    return "sliding_window" in ARCHITECTURES[name]
