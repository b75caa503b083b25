"""Liger's `apply_liger_kernel_to_*`. They differ only in their switches, since `tigon.patch` knows no model by name."""

import dataclasses
import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from torch import nn

from tigon.compat.liger import construction
from tigon.compat.liger.switches import FUSED, PLAIN, Switches

# Each function's arguments in order, and the functions that have them. A switch with "-" is off by default.
_LOSS = f"-{PLAIN} {FUSED}"
_FUNCTIONS = {
    f"rope {_LOSS} rms_norm swiglu model": """
        exaone4 falcon_h1 hunyuan_v1_dense hunyuan_v1_moe llama ministral mistral mixtral olmo2 olmo3 phi3 qwen2
        qwen2_5_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_vl_moe smollm3""",
    f"-rope {_LOSS} rms_norm swiglu model": "deepseek_v2 deepseek_v3 glm4 glm4v glm4v_moe qwen3_next",
    f"rope {_LOSS} rms_norm -swiglu model": "gpt_oss qwen3_vl",
    f"-rope {_LOSS} rms_norm -swiglu model": "deepseek_v4",
    f"rope {_LOSS} rms_norm swiglu model layer_norm": "llama4",
    f"rope {_LOSS} layer_norm rms_norm swiglu model": "mllama muse_glimmer",
    f"rope {_LOSS} rms_norm layer_norm swiglu model": "qwen2_vl",
    f"rope {PLAIN} -{FUSED} rms_norm swiglu model": "granite",
    "rope rms_norm swiglu model": "pixtral",
    f"rope {_LOSS} rms_norm geglu model": "gemma gemma2 gemma3_text",
    f"-rope {_LOSS} rms_norm geglu model": "gemma4_text",
    f"rope {_LOSS} layer_norm rms_norm geglu model": "gemma3 paligemma",
    f"-rope {_LOSS} -layer_norm rms_norm geglu model": "gemma4",
    f"{_LOSS} model kwargs": "llava",
    f"{_LOSS} rms_norm layer_norm model kwargs": "internvl smolvlm",
    f"relu_squared {_LOSS} model kwargs": "nemotron",
}
_ARGUMENTS = {name: arguments.split() for arguments, names in _FUNCTIONS.items() for name in names.split()}
# The name of the function for each model type. A text model within a multimodal one has a type of its own.
_WITH_TEXT_MODELS = "llama4", "qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"
_NAMES = {name: name for name in _ARGUMENTS} | {f"{name}_text": name for name in _WITH_TEXT_MODELS}
_NAMES["mllama_text_model"] = "mllama"


def _defaults(model_type: str) -> dict[str, bool]:
    """The default of each switch. A type that Liger lacks gets Granite's, which keep the logits, as Liger would."""
    switches = [word for word in _ARGUMENTS[_NAMES.get(model_type, "granite")] if word not in ("model", "kwargs")]
    return {word.lstrip("-"): not word.startswith("-") for word in switches}


def _apply_liger_kernel_to_instance(model: nn.Module, **kwargs: Any) -> None:
    """Patch this model, of any type. As in Liger, keywords that are not switches are ignored."""
    model_type = construction.type_of(model)
    if not _ran_registered(model_type, {**kwargs, "model": model}):
        Switches.of(_defaults(model_type), kwargs).apply(model)


def _apply_liger_kernel(model_type: str, **kwargs: Any) -> None:
    """Patch every model of this type: those that exist, and those built later."""
    if model_type and not _ran_registered(model_type, kwargs):
        _patch_type(model_type, kwargs)


def _ran_registered(model_type: str, kwargs: dict[str, Any]) -> bool:
    """Calls the function that a program has put in Liger's table for this type, and says whether there was one."""
    function = MODEL_TYPE_TO_APPLY_LIGER_FN.get(model_type)
    if function is None or function is _BY_NAME.get(_NAMES.get(model_type, "")):
        return False
    known = {"model", *inspect.signature(function).parameters}
    function(**{name: value for name, value in kwargs.items() if name in known})
    return True


def _patch_type(model_type: str, given: dict[str, Any]) -> None:
    switches, name = Switches.of(_defaults(model_type), given), _NAMES.get(model_type)
    related = [other for other in _NAMES if _NAMES[other] == name]
    construction.patch_every(dict.fromkeys([model_type, *related], switches.apply))
    if f"{name}_text" in _ARGUMENTS:  # Gemma's text models get the layers from both functions, the loss from their own
        layers = dataclasses.replace(switches, fused_loss=False)
        construction.patch_every({f"{name}_text": layers.apply}, replace=False)


def _function(name: str) -> Callable[..., None]:
    """Makes `apply_liger_kernel_to_{name}`, with Liger's signature."""
    defaults: dict[str, Any] = {**_defaults(name), "model": None}
    signature = inspect.Signature([
        inspect.Parameter(word, inspect.Parameter.VAR_KEYWORD)
        if word == "kwargs"
        else inspect.Parameter(word, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=defaults[word])
        for word in (word.lstrip("-") for word in _ARGUMENTS[name])
    ])  # fmt: skip

    def apply(*args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{apply.__name__}(): {error}") from None
        given.update(given.pop("kwargs", {}))
        if (model := given.pop("model", None)) is None:
            _patch_type(name, given)
        else:
            Switches.of(_defaults(name), given).apply(model)

    apply.__name__ = apply.__qualname__ = f"apply_liger_kernel_to_{name}"
    apply.__doc__ = f"Run `model` on Tigon's kernels or, without one, every model of type {name}."
    vars(apply)["__signature__"] = signature
    return apply


def is_transformers_available() -> bool:
    return find_spec("transformers") is not None


_BY_NAME = {name: _function(name) for name in _ARGUMENTS}
MODEL_TYPE_TO_APPLY_LIGER_FN = {model_type: _BY_NAME[name] for model_type, name in _NAMES.items()}
globals().update({function.__name__: function for function in _BY_NAME.values()})
__all__ = ["MODEL_TYPE_TO_APPLY_LIGER_FN", "_apply_liger_kernel", "_apply_liger_kernel_to_instance"]
__all__ += ["is_transformers_available", *[function.__name__ for function in _BY_NAME.values()]]
