"""Real transformers architectures at toy sizes, with random weights and no download."""

import torch
import transformers

VOCAB = 211  # prime, so that it equals no other size

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Settings that make each architecture's peculiarity matter. The usual softcap of 30 does nothing to logits this small.
_SETTINGS = {
    "mistral": {"head_dim": 16},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 1.5},
    "gemma3_text": {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4},
    "phi3": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}},
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 4.0},
}
FULLY_FUSED = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3")


def tiny_model(model_type="llama", *, seed=0, **settings):
    """A causal language model in fp32 on the CPU, in training mode. `settings` go to its config."""
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | _SETTINGS.get(model_type, {}) | settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():  # with norm weights of 1 and biases of 0, dropping them would not show
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.train()


def tiny_batch(batch=2, length=8, *, seed=0, device="cpu"):
    """Keyword arguments for a training call, with a few labels ignored."""
    input_ids = torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))
    labels = input_ids.clone()
    labels[0, :3] = -100
    return {"input_ids": input_ids.to(device), "labels": labels.to(device)}
