"""The layers give what the installed Liger gives: the same parameters at the start, then values and gradients."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.usefixtures("runnable_liger")

B, T, H, INNER, HEADS, D = 2, 6, 32, 64, 4, 16
CONFIG = SimpleNamespace(
    hidden_size=H, intermediate_size=INNER, hidden_act="silu", mlp_multipliers=(0.7, 1.3), num_local_experts=4,
    use_double_wide_mlp=True, num_hidden_layers=4, num_kv_shared_layers=2,
)  # fmt: skip
GELU_CONFIG = SimpleNamespace(**vars(CONFIG) | {"hidden_act": "gelu_pytorch_tanh"})


class Drawn:
    """Stands for a random tensor in a case."""

    def __init__(self, *shape, make=lambda x: x, trained=True):
        self.shape, self.make, self.trained = shape, make, trained

    def draw(self, seed, device):
        x = self.make(torch.randn(self.shape, generator=torch.Generator().manual_seed(seed)))
        return x.to(device).requires_grad_(self.trained and x.is_floating_point())


def fixed(*shape, make=lambda x: x):
    return Drawn(*shape, make=make, trained=False)


def twice(x):
    return torch.cat([x, x], -1)


def as_complex(x):
    return torch.polar(torch.ones_like(x), x)


X, WEIGHT, QK = Drawn(B, T, H), Drawn(H), (Drawn(B, HEADS, T, D), Drawn(B, 2, T, D))
QK_BY_TOKEN = Drawn(B, T, HEADS, D), Drawn(B, T, 2, D)
CHOICES = Drawn(B * T, 4, make=lambda x: x.topk(2).indices.int()), Drawn(B * T, 2)

# The class's path, its arguments, and those of a call.
MODULES = [
    ("LigerRMSNorm", (H,), (X,)),
    ("LigerRMSNorm", (H, 0.1, 0.5, "none", "zeros"), (X,)),
    ("LigerRMSNorm", (H, 0.1, 0.0, "llama", "ones", True, None, False), (X,)),
    *[(f"rms_norm.LigerRMSNormFor{family}", (H, 0.1), (X,)) for family in (
        "Gemma", "Gemma2", "Gemma3", "Gemma4", "Glm4", "MuseGlimmer", "MuseGlimmerTextCentered", "Olmo2", "Qwen3Next",
    )],
    ("rms_norm.LigerRMSNormForGemma4", (H, 0.1, 0.0, "gemma", "ones", False, False), (X,)),
    ("LigerFusedAddRMSNorm", (H, 0.1, 1.0, "gemma"), (X, X)),
    ("LigerModulatedRMSNorm", (H, 0.1), (X, Drawn(B, H), Drawn(B, H))),
    ("LigerModulatedRMSNorm", (H, 0.1, 1.0), (X, WEIGHT)),
    ("LigerModulatedRMSNorm", (H, 0.1, 0.0, "llama", "ones", True, False), (X, Drawn(4, H), Drawn(4, 1, H))),
    ("LigerLayerNorm", (H, 0.1), (X,)),
    ("LigerLayerNorm", (H, 0.1, True, "zeros"), (X,)),
    ("group_norm.LigerGroupNorm", (T, 3, 0.1, True), (X,)),
    ("LigerPolyNorm", (0.1,), (X,)),
    ("LigerDyT", (H,), (X,)),
    ("LigerDyT", (H, False, 0.3), (X,)),
    ("LigerReLUSquared", (), (X,)),
    ("LigerSoftmax", (), (X,)),
    ("LigerSparsemax", (1,), (X,)),
    ("experimental.LigerEmbedding", (4, H), CHOICES[:1]),
    ("experimental.LigerEmbedding", (4, H, 1), CHOICES[:1]),
    *[(name, (CONFIG,), (X,)) for name in (
        "LigerSwiGLUMLP", "LigerSwiGLUMLPForMuseGlimmer", "LigerPhi3SwiGLUMLP", "LigerFalconH1SwiGLUMLP",
        "LigerBlockSparseTop2MLP", "swiglu.LigerHunyuanV1SwiGLUMLP", "LigerGEGLUMLP",
    )],
    ("LigerQwen3MoeSwiGLUMLP", (CONFIG, 2 * INNER), (X,)),
    ("geglu.LigerGEGLUMLPForGemma4", (CONFIG, 1), (X,)),
    ("geglu.LigerGEGLUMLPForGemma4", (CONFIG, 2), (X,)),
    ("LigerTiledSwiGLUMLP", (CONFIG, 4), (X,)),
    ("LigerTiledGEGLUMLP", (GELU_CONFIG,), (X,)),
    ("LigerExperts", (CONFIG,), (X, *CHOICES)),
    ("LigerMLP", (CONFIG,), (X,)),
    ("LigerFalconH1MLP", (CONFIG,), (X,)),
]  # fmt: skip
FUNCTIONS = [
    ("transformers.functional.liger_rms_norm", (X, WEIGHT, 0.1, 0.5, "gemma")),
    ("transformers.functional.liger_fused_add_rms_norm", (X, X, WEIGHT, 0.1, 1.0, "gemma")),
    ("transformers.functional.liger_modulated_rms_norm", (X, WEIGHT, Drawn(B, H), Drawn(B, H), 0.1, 0.5)),
    ("transformers.functional.liger_swiglu", (X, X)),
    ("transformers.functional.liger_geglu", (X, X)),
    ("ops.LigerRMSNormFunction.apply", (X, WEIGHT, 0.1, 0.5, 1)),
    ("ops.LigerSiLUMulFunction.apply", (X, X, -0.7, 1.3)),
    ("ops.LigerFusedGateUpSiLUMulFunction.apply", (Drawn(T, H),)),
    ("ops.LigerSoftmaxFunction.apply", (X,)),
    ("ops.LigerSparsemaxFunction.apply", (X, 1)),
    ("ops.LigerReLUSquaredFunction.apply", (X,)),
    ("ops.LigerEmbeddingFunction.apply", (Drawn(4, H), CHOICES[0])),
    ("functional.rms_norm", (X, WEIGHT)),
    ("functional.fused_add_rms_norm", (X, X, WEIGHT, 0.1, 1.0, "gemma")),
    ("functional.layer_norm", (X, WEIGHT, WEIGHT, 0.1)),
    ("functional.swiglu", (X, X, -0.7, 1.3)),
    ("functional.cross_entropy", (Drawn(T, H), Drawn(T, H, make=lambda x: x.argmax(1)), None, 3, 0.1, 0.2, "sum", 2.0)),
    ("transformers.liger_rotary_pos_emb", (*QK, fixed(B, T, D), fixed(B, T, D))),
    ("transformers.functional.liger_rope", (*QK, fixed(T + 3, 12), fixed(T + 3, 12))),
    ("ops.LigerRopeFunction.apply", (*QK, fixed(B, 1, T, D // 2), fixed(B, 1, T, D // 2), None, 1, D)),
    ("transformers.rope.liger_rotary_pos_emb_gpt_oss", (*QK, fixed(B, T, D // 2), fixed(B, T, D // 2))),
    ("transformers.rope.liger_rotary_pos_emb_vision", (Drawn(T, HEADS, D), Drawn(T, 2, D), fixed(T, D), fixed(T, D))),
    ("ops.LigerStridedRopeFunction.apply", (*QK_BY_TOKEN, fixed(B, 6), fixed(B, 6))),
    ("ops.LigerStridedRopeFunction.apply", (*QK_BY_TOKEN, fixed(T, D), fixed(T, D), None, 1)),
    ("transformers.functional.liger_qwen2vl_mrope", (*QK, fixed(3, B, T, D), fixed(3, B, T, D), [2, 1, 5])),
    ("transformers.liger_llama4_text_rotary_pos_emb", (*QK_BY_TOKEN, fixed(1, T, D // 2, make=as_complex))),
    ("ops.LigerLlama4RopeFunction.apply", (*QK_BY_TOKEN, fixed(T, D // 2, 2))),
    ("ops.LigerLlama4RopeFunction.apply", (*QK_BY_TOKEN, fixed(T, D))),
    ("transformers.liger_llama4_vision_rotary_pos_emb", (*QK_BY_TOKEN, fixed(T, 1, D // 2, make=as_complex))),
    ("transformers.liger_llama4_vision_rotary_pos_emb", (*QK_BY_TOKEN, fixed(T, 1, D // 2))),
]  # fmt: skip


def find(root, path):
    found = import_module(root)
    for name in path.split("."):
        found = getattr(found, name) if hasattr(found, name) else import_module(f"{found.__name__}.{name}")
    return found


def both(path):
    # Liger's two whole-MLP kernels search for settings for minutes. Their twins have the same state and formula.
    twin = path.replace(".LigerMLP", ".LigerSwiGLUMLP").replace("H1MLP", "H1SwiGLUMLP")
    return find("tigon.compat.liger", path), find("liger_kernel", twin)


def results(function, arguments, device, parameters=()):
    """Liger may overwrite its inputs and its upstream gradients, so it gets copies of the former."""
    leaves = [a.draw(seed, device) if isinstance(a, Drawn) else a for seed, a in enumerate(arguments)]
    outputs = function(*[leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
    outputs = [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y is not None]
    values = [y.detach().clone() for y in outputs]
    trained = [leaf for leaf in (*leaves, *parameters) if getattr(leaf, "requires_grad", False)]
    upstream = [fixed(*y.shape).draw(99, device).to(y.dtype) for y in outputs]
    return [*values, *torch.autograd.grad(outputs, trained, upstream)]


def assert_alike(mine, theirs, precision=1e-5):
    assert len(mine) == len(theirs)
    for actual, expected in zip(mine, theirs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (actual - expected).norm() <= precision * expected.norm()


def label(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(("name", "arguments", "inputs"), MODULES, ids=label)
def test_a_module_starts_and_computes_as_ligers(name, arguments, inputs, device):
    pair = []
    for cls in both(f"transformers.{name}"):
        torch.manual_seed(0)
        pair.append(cls(*arguments).to(device))
    mine, theirs = pair
    assert [(key, p.shape) for key, p in mine.named_parameters()] == [
        (k, p.shape) for k, p in theirs.named_parameters()
    ]
    assert {key: value for key, value in vars(theirs).items() if key[0] != "_"}.items() <= vars(mine).items()
    if name != "LigerExperts" and arguments != (CONFIG, 2):  # not initialised; Liger draws the narrow layers first
        torch.testing.assert_close(mine.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for seed, parameter in enumerate(theirs.parameters()):
        parameter.data = fixed(*parameter.shape).draw(seed + 10, device) / 4
    mine.load_state_dict(theirs.state_dict())
    assert_alike(*[results(module, inputs, device, list(module.parameters())) for module in pair])


@pytest.mark.parametrize(("path", "inputs"), FUNCTIONS, ids=label)
def test_a_function_computes_as_ligers(path, inputs, device):
    assert_alike(*[results(function, inputs, device) for function in both(path)])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["LigerRMSNorm", "LigerLayerNorm", "LigerFusedAddRMSNorm"])
def test_a_norm_keeps_its_inputs_dtype_beside_a_wider_weight(name, autocast, device):
    inputs = [Drawn(B, T, H, make=lambda x: x.half())] * (2 if "Add" in name else 1)
    with torch.autocast(device.type, torch.float16, enabled=autocast):
        found = [results(cls(H).to(device), inputs, device) for cls in both(f"transformers.{name}")]
    assert_alike(*found, precision=2 * torch.finfo(torch.float16).eps)


def test_the_whole_mlp_function_is_ligers_mlp_without_the_module(device):
    theirs = find("liger_kernel", "transformers.LigerFalconH1SwiGLUMLP")(CONFIG).to(device)
    weights, apply = list(theirs.parameters()), find("tigon.compat.liger", "ops.LigerMLPFunction.apply")
    mine = results(lambda x: apply(x, *weights, *CONFIG.mlp_multipliers), [X], device, weights)
    assert_alike(mine, results(theirs, [X], device, weights))
