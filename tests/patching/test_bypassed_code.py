"""A fusion does the work of modules without calling them as the model would. What is added to those still runs."""

import copy
import functools

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from patching.compare import assert_runs_fused, step
from peft import LoraConfig, inject_adapter_in_model
from tiny_models import tiny_model
from torch import nn

import tigon

pytestmark = [
    pytest.mark.usefixtures("pytorch_path"),
    pytest.mark.filterwarnings("ignore:Tigon builds", "ignore:::peft"),
]


class Amplify(ModelHook):
    def post_forward(self, module, output):
        return output * 1.5


def amplified(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * 1.5)


def hook_after_accelerates(module):
    add_hook_to_module(module, AlignDevicesHook())
    add_hook_to_module(module, Amplify(), append=True)


def forward_around_accelerates(module):
    add_hook_to_module(module, AlignDevicesHook())
    module.forward = amplified(module.forward)


def subclass_with(name, module):
    module.__class__ = type("Amplified", (type(module),), {name: amplified(getattr(type(module), name))})


WRAPPERS = {
    "a hook through accelerate": lambda module: add_hook_to_module(module, Amplify()),
    "a hook after accelerate's": hook_after_accelerates,
    "a forward around accelerate's": forward_around_accelerates,
    "a subclass's forward": functools.partial(subclass_with, "forward"),
    "a subclass's __call__": functools.partial(subclass_with, "__call__"),
}
BYPASSED = (
    "model.layers.0.mlp.act_fn",
    "model.layers.0.post_attention_layernorm",
    "model.layers.0.mlp.up_proj",
    "lm_head",
)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_code_around_a_modules_forward_runs(wrapper, adapted, patch_first):
    plain = tiny_model(num_hidden_layers=1)
    if adapted:
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["up_proj", "lm_head"], init_lora_weights=False), plain)
    patched = copy.deepcopy(plain)
    if patch_first:
        tigon.patch(patched)
    for name in BYPASSED:
        for model in (plain, patched):
            WRAPPERS[wrapper](model.get_submodule(name))
    if not patch_first:
        tigon.patch(patched)
    assert_same(step(patched), step(plain))


def test_a_sequence_of_accelerates_own_hooks_is_still_fused():
    model = tiny_model(num_hidden_layers=1)
    tigon.patch(model)
    for name in BYPASSED * 2:
        add_hook_to_module(model.get_submodule(name), AlignDevicesHook(), append=True)
    assert_runs_fused(model)


def test_a_hook_on_all_modules_sees_the_activations():
    plain = tiny_model("qwen3_moe")
    patched, activation = copy.deepcopy(plain), type(plain.model.layers[0].mlp.act_fn)
    tigon.patch(patched)
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y * 1.5 if type(m) is activation else None):
        assert_same(step(patched), step(plain))


class Collecting(nn.SiLU):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(super().forward(x))
        return self.seen[-1]


@pytest.mark.parametrize("name", ["model.layers.0.mlp", "model.layers.1.mlp.experts"])
def test_an_activation_that_keeps_its_results_for_a_loss_is_called(name):
    model = tiny_model("qwen3_moe")
    act = model.get_submodule(name).act_fn = Collecting()
    assert "changes its attributes" in tigon.patch(model).skipped[name]
    assert act.seen == []
    step(model)
    assert act.seen


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: nn.LayerNorm(32, bias=False), "bias"),
        (lambda: nn.RMSNorm(32, eps=1e-5, elementwise_affine=False), "weight"),
    ],
)
def test_a_parameter_that_a_norm_gains_is_applied_and_trained(make, name):
    plain = tiny_model(num_hidden_layers=1)
    plain.model.layers[0].post_attention_layernorm = make()
    patched = copy.deepcopy(plain)
    assert "model.layers.0.post_attention_layernorm" in tigon.patch(patched).fused["norms"]
    for model in (plain, patched):
        setattr(model.model.layers[0].post_attention_layernorm, name, nn.Parameter(torch.linspace(0.5, 1.5, 32)))
    assert_same(step(patched), step(plain))
