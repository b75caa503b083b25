"""Where a demo's model comes from: a checkpoint, or a named architecture with random weights."""

from __future__ import annotations  # naming a model class imports seconds of code, which would delay each error

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from tigon.bench.architectures import ARCHITECTURES, build_model
from tigon.demo import DemoError

_ARCHITECTURE_NAMES = ", ".join(ARCHITECTURES)
_OFFER = (
    "With no download, the demo can train random weights:\n"
    f"  tigon demo --random-weights --model {next(iter(ARCHITECTURES))}\n"
    f"The architectures are {_ARCHITECTURE_NAMES}."
)


class RandomWeights:
    """A named architecture that reads bytes as tokens, so that nothing is downloaded."""

    def __init__(self, name: str) -> None:
        self._architecture = name.rpartition("/")[2]  # a name on the Hub starts with its owner
        if self._architecture not in ARCHITECTURES:
            raise DemoError(f"With --random-weights, --model must be one of {_ARCHITECTURE_NAMES}, not {name}.")
        self.title = f"{self._architecture} with random weights, and bytes as tokens"

    def encode(self, text: str) -> Sequence[int]:
        return list(text.encode())

    def load(self, device: torch.device, dtype: torch.dtype) -> transformers.PreTrainedModel:
        torch.manual_seed(0)
        return cast("transformers.PreTrainedModel", build_model(self._architecture, device, dtype))


class Checkpoint:
    """A pretrained causal language model in a folder, on the Hub, or in the Hub's local cache."""

    def __init__(self, name: str) -> None:
        self.title = name
        self._location, self._hub_problem = _locate(name)
        self._config = self._fetch(transformers.AutoConfig)
        if not _is_causal(self._config):
            raise DemoError(f"{name} is a {self._config.model_type} model, not a causal language model.")

    def encode(self, text: str) -> Sequence[int]:
        tokens = self._fetch(transformers.AutoTokenizer).encode(text, add_special_tokens=False, verbose=False)
        if not tokens:  # where its files are missing, transformers makes a tokenizer with no vocabulary
            raise DemoError(self._hub_problem or f"{self.title} has no tokenizer.")
        return tokens

    def load(self, device: torch.device, dtype: torch.dtype) -> transformers.PreTrainedModel:
        """The model. On the meta device, its weights are not downloaded."""
        torch.manual_seed(0)  # for any weight that the checkpoint lacks
        if device.type == "meta":
            with device:
                return transformers.AutoModelForCausalLM.from_config(self._config, dtype=dtype)
        return self._fetch(transformers.AutoModelForCausalLM, dtype=dtype).to(device)

    def _fetch(self, auto_class: Any, **options: Any) -> Any:
        try:
            return auto_class.from_pretrained(self._location, trust_remote_code=False, **options)
        except Exception as error:  # each file format's reader has exceptions of its own
            reason = str(error).strip().partition("\n")[0]
            raise DemoError(self._hub_problem or f"Cannot load {self.title}: {reason}") from error


def _locate(name: str) -> tuple[str, str | None]:
    """The folder or Hub name to load from. If that is the cache, also the message to show should it lack a file."""
    if Path(name).is_dir():
        return name, None
    try:
        # Asked once here, because transformers retries each file at length, even with `local_files_only`.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=5)
        return name, None
    except HFValidationError as error:
        raise DemoError(f"{name} is neither a folder nor the name of a model on the Hugging Face Hub.") from error
    except Exception as error:  # a network failure's type depends on the Hub client's HTTP library
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            problem = (
                f"{name} is neither a folder nor a model that the Hugging Face Hub lets you read. "
                "Check the name; for a gated or private model, run `hf auth login`."
            )
        else:
            problem = f"The Hugging Face Hub cannot be reached, and {name} is not in the local cache.\n{_OFFER}"
    cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    if not isinstance(cached, str):
        raise DemoError(problem)
    return str(Path(cached).parent), problem


def _is_causal(config: transformers.PretrainedConfig) -> bool:
    # Encoders such as BERT also load as causal models, and would then see the tokens that they are to predict.
    kind = type(config)
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (is_encoder or config.is_encoder_decoder)
