"""A small model with random weights, of any causal or image-text-to-text type in transformers."""

import copy
from typing import Any

import torch
import transformers
from sweep.batches import Recipe, image_recipe, takes_images
from sweep.configs import HEADS, Heads, shrink
from sweep.quirks import REQUIRED
from transformers.models.auto import modeling_auto

_MAX_PARAMETERS = 40_000_000


def model_classes() -> dict[str, str]:
    """Where a type has both kinds of class, its name means the multimodal one, and "TYPE:causal" the other."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    others = {f"{name}:causal": cls for name, cls in causal.items() if multimodal.get(name, cls) != cls}
    return dict(sorted((causal | multimodal | others).items()))


def build(name: str) -> tuple[Any, Recipe]:
    """A model in fp32 on the CPU, and inputs that it was seen to take: with images if any layout works."""
    cls, default = _class_and_config(name)
    text_only, errors = None, []
    for heads in HEADS:
        try:
            model = _instance(cls, default, heads)
            if takes_images(model):
                try:
                    return model, image_recipe(model)
                except Exception as error:
                    errors.append(error)
            if (loss := model(**Recipe().draw(model, 0)).get("loss")) is None or not loss.isfinite():
                raise ValueError("labels give it no finite loss")
            if not takes_images(model):
                return model, Recipe()
            text_only = text_only or model
        except Exception as error:  # these sizes do not fit together
            errors.append(error)
    if text_only is None:
        raise errors[0]
    return text_only, Recipe()


def _class_and_config(name: str) -> tuple[Any, Any]:
    cls, model_type = getattr(transformers, model_classes()[name]), name.removesuffix(":causal")
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(REQUIRED.get(model_type, {})))
    if cls.config_class is not type(config) and isinstance(config.get_text_config(), cls.config_class):
        config = config.get_text_config()
    return cls, config


def _instance(cls: Any, default: Any, heads: Heads) -> Any:
    fields = shrink(default, heads, tokens={})
    fields.pop("model_type", None)
    if "is_decoder" in fields and not fields.get("is_encoder_decoder"):
        fields["is_decoder"] = True
    config = type(default)(**fields)
    with torch.device("meta"):
        size = cls(copy.deepcopy(config)).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"it still has {size / 1e6:.0f} million parameters")
    torch.manual_seed(0)
    model = cls(config).float().train()
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            if not parameter.abs().lt(1e4).all():  # the model has left it unwritten
                parameter.normal_(0, 0.02)
            # With norm weights of 1 and biases of 0, dropping them would not show.
            parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.ndim < 2 else 0.03)
    return model
