"""Loads a user's language model, and says plainly why if it cannot."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from tigon.testing.batches import image_batch


class CannotLoad(Exception):
    """The model or its processor cannot be loaded. The message is worded for the user."""


def load_model(name: str, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """A causal or image-text-to-text model on the CPU, in training mode. With no `dtype`, it keeps its own."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise CannotLoad("loading a model needs transformers: pip install transformers") from error

    _check_name(name)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        if getattr(config, "quantization_config", None):
            raise CannotLoad(f"{name} is quantised, so it cannot run in a wider dtype; check its unquantised original")
        model, found = _auto_class(config).from_pretrained(
            name, dtype=dtype or "auto", trust_remote_code=trust_remote_code, output_loading_info=True
        )
    except CannotLoad:
        raise
    except Exception as error:  # the hub's client, the file readers and the model each have their own
        raise CannotLoad(_explain(name, error)) from error
    if missing := sorted(found["missing_keys"]):
        saved_as = (config.architectures or ["another class"])[0]
        raise CannotLoad(f"{name} was saved as {saved_as}, and lacks {missing[0]} of a {type(model).__name__}")
    return model.train()


def load_processor(name: str, model: Any, trust_remote_code: bool) -> Any:
    """The model's processor, once it has prepared an image without error; or None if the model takes no images."""
    import transformers

    if "image" not in getattr(model, "input_modalities", ()):
        return None
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
        image_batch(model, 0, processor)
    except Exception as error:  # it may be absent, lack a chat template, or need a package
        raise CannotLoad(" ".join(str(error).split()).partition(". ")[0]) from error
    return processor


def _check_name(name: str) -> None:
    path = Path(name)
    if os.path.isdir(path):
        if not (path / "config.json").is_file():
            raise CannotLoad(f"{name} has no config.json; give a folder that a whole model's save_pretrained wrote")
    elif os.path.exists(path):
        raise CannotLoad(f"{name} is a file; give the model's folder")
    elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise CannotLoad(f"there is no folder {name!r}")


def _auto_class(config: Any) -> Any:
    import transformers

    causal, multimodal = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
    remote = getattr(config, "auto_map", None) or {}
    fitting = [auto for auto in (multimodal, causal) if type(config) in auto._model_mapping or auto.__name__ in remote]
    if not fitting:
        raise CannotLoad(f"{config.model_type} is neither a causal language model nor an image-text-to-text model")
    saved_as_causal = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    return fitting[-1] if saved_as_causal else fitting[0]


def _explain(name: str, error: Exception) -> str:
    message = " ".join(str(error).split())
    if "trust_remote_code" in message:
        return f"{name} needs code of its own; read it, then allow it with --trust-remote-code"
    if isinstance(error, OSError) and not os.path.isdir(name):
        return f"{name} is no folder, and could not be fetched from the Hugging Face Hub: {message}"
    return f"cannot load {name}: {message}"
