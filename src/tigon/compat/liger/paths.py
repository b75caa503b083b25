"""Liger's import paths, as modules that have no file and look their names up in the adapters.

Liger's modules import from each other, and programs take a name from whichever module they saw it in. So all the
modules under `transformers` and `ops` share one namespace.
"""

import functools
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from tigon.compat.liger import missing
from tigon.compat.liger.adapting import REPLACED

HOME = "tigon.compat.liger"

# Modules of this package, whose `__all__` a path takes its names from.
_SHARED = (
    "layers", "rms_norms", "mlps", "rotary", "models", "rebinding", "losses", "fsdp", "neighborhood", "multi_token",
    "int2", "residuals", "missing",
)  # fmt: skip
_NEED_TRANSFORMERS = {
    "AutoLigerKernelForCausalLM": "auto",
    "LigerCausalLMOutputWithPast": "auto",
    "LigerMoeCausalLMOutputWithPast": "auto",
}
_NEED_TRL = {"LigerORPOTrainer": "orpo_trainer"}

_IN_BOTH = """
    cross_entropy dyt experimental experimental.embedding fused_add_rms_norm fused_ce_tvd fused_linear_cross_entropy
    fused_linear_jsd fused_linear_kl_div fused_linear_score_centering fused_neighborhood_attention geglu group_norm
    grpo_loss jsd kl_div layer_norm llama4_rope mhc mlp modulated_rms_norm multi_token_attention poly_norm qwen2vl_mrope
    relu_squared rms_norm rope softmax sparsemax swiglu tiled_mlp tvd vocab_parallel_cross_entropy
"""
_IN_OPS = "attn_res configure experimental.mm_int8int2 fused_linear_scaled_cross_entropy fused_moe utils"
_IN_TRANSFORMERS = """
    auto_model fsdp functional model model.loss_utils model.output_classes monkey_patch trainer trainer.orpo_trainer
    trainer_integration
"""
_COPIED_MODELS = """
    deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma4 glm4 glm4v glm4v_moe gpt_oss
    hunyuan_v1 internvl llama llama4 llava ministral mistral mixtral mllama muse_glimmer nemotron olmo2 olmo3 paligemma
    phi3 pixtral qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3
    smolvlm
"""


def _tree(package: str, children: str, sources: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys([package, *[f"{package}.{child}" for child in children.split()]], sources)


SOURCES = {
    "": ("selection",),
    **_tree("ops", f"{_IN_BOTH} {_IN_OPS}", (*_SHARED, "kernel_helpers")),
    **_tree("ops.backends", "registry", ("backend_registry",)),
    **_tree("transformers", f"{_IN_BOTH} {_IN_TRANSFORMERS}", _SHARED),
    **_tree("transformers.model", _COPIED_MODELS, _SHARED),
    **_tree("megatron", "cross_entropy monkey_patch rms_norm swiglu", ("megatron_modules", "megatron_patch")),
    **_tree("triton", "monkey_patch", ("selection",)),
    "backends": ("selection",),
    "env_report": ("utils",),
}
_NAMESAKES = ("configure", "fused_linear_score_centering")  # functions that a submodule of the same name would hide
_WITH_FILES = ("chunked_loss", "functional", "utils")  # these, and what is under them, are modules of this package


class _Module(ModuleType):
    """Notes which `liger_*` functions a program replaces, since the adapters must then call the replacement."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not (is_adapter(value) and name in _NAMESAKES):
            super().__setattr__(name, value)
        if self.__name__.endswith(".transformers.functional") and name.startswith("liger_"):
            REPLACED[name] = value

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        REPLACED.pop(name, None)


class Loader:
    def __init__(self, path: str) -> None:
        self.path = path

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if reason := missing.PACKAGES.get(self.path):
            raise ImportError(str(missing.NotProvidedError(reason)), name=module.__name__)
        vars(module).update(
            __file__=__file__,
            __getattr__=functools.partial(attribute, module.__name__, self.path),
            __dir__=functools.partial(_names, self.path),
            _tigon_path=self.path,
        )


class _OwnFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith(f"{HOME}.") and not _has_file(name.removeprefix(f"{HOME}."))
        return spec_for(name, HOME) if is_ours else None


def add_finder() -> None:
    sys.meta_path.append(_OwnFinder())


def spec_for(name: str, root: str) -> ModuleSpec | None:
    path = name.removeprefix(f"{root}.")
    if not _exists(path):
        return None
    return ModuleSpec(name, Loader(path), origin=__file__, is_package=True)  # type: ignore[arg-type]


def is_adapter(module: object) -> bool:
    return "_tigon_path" in getattr(module, "__dict__", ())


def attribute(module_name: str, path: str, name: str) -> Any:
    """Looks `name` up for the module at this path, as that module's `__getattr__`."""
    if name == "__all__":
        return [name for name in _names(path) if not name.startswith("_") or name.startswith("_apply_liger_kernel")]
    if not name.startswith("__"):
        if not _has_file(path):
            for source in map(_source, SOURCES[path]):
                if name in source.__all__:
                    return getattr(source, name)
        if _exists(f"{path}.{name}".lstrip(".")) and f"{path}.{name}".lstrip(".") not in missing.PACKAGES:
            return import_module(f"{module_name}.{name}")
        if _has_file(path):
            return getattr(_source(path), name)
        if set(_SHARED) <= set(SOURCES[path]):
            if home := (_NEED_TRANSFORMERS | _NEED_TRL).get(name):
                return getattr(_source(home), name)
            if found := missing.internal(name):
                return found
    raise AttributeError(f"module {module_name!r} has no attribute {name!r}")


def _names(path: str) -> list[str]:
    if _has_file(path):
        source = _source(path)
        return list(getattr(source, "__all__", None) or dir(source))
    names = [name for source in SOURCES[path] for name in _source(source).__all__]
    if path.startswith("transformers") and find_spec("transformers") is not None:
        names += _NEED_TRANSFORMERS
    if "trainer" in path.split("."):
        names += _NEED_TRL
    return names


def _has_file(path: str) -> bool:
    return path.partition(".")[0] in _WITH_FILES


def _exists(path: str) -> bool:
    if not _has_file(path):
        return path in SOURCES or path in missing.PACKAGES
    _source(path.partition(".")[0])  # it may make its submodules as it is imported
    try:
        return find_spec(f"{HOME}.{path}") is not None
    except ModuleNotFoundError:  # its parent is no package
        return False


def _source(name: str) -> Any:
    return import_module(f"{HOME}.{name}")
