"""`graphs=True`. With no GPU, the graphs are emulated, with a pool that reuses memory as the real one does."""

import contextlib
import copy
import gc
import pickle
import sys
import weakref
from unittest import mock

import bitsandbytes
import peft
import pytest
import torch
import transformers
from patching.compare import gradients, patched_copy, step
from patching.emulated_graphs import graphs_on
from patching.ragged import assert_steps_alike, packed, padded
from stacks.trainers import own_accelerate_state, train, trainer_for
from tiny_models import tiny_batch, tiny_hybrid, tiny_model
from torch import nn
from torch.utils._python_dispatch import BaseTorchDispatchMode

import tigon
from tigon.ops.layer import segment
from tigon.patching.batch import graphs, layer_graph
from tigon.runtime import modes
from tigon.runtime.device import force_limits
from tigon.runtime.dispatch import kernels_on_cpu
from tigon.runtime.graphs import Graph, Memory

pytestmark = [pytest.mark.usefixtures("pytorch_path", "pool"), pytest.mark.filterwarnings("ignore:Tigon builds")]
UNTIL_CAPTURED = graphs.RECURRENCES + 1
CHANGED = "the model has changed since they were captured"


@pytest.fixture
def pool(device):
    with graphs_on(device) as pool:
        yield pool


@pytest.fixture
def captures(pool, monkeypatch):
    """The pool of each capture."""
    found, capture = [], pool.capture
    monkeypatch.setattr(pool, "capture", lambda self, run: found.append(weakref.ref(self)) or capture(self, run))
    return found


def why_not(model):
    """None if the last call was replayed."""
    report = tigon.explain(model)
    reasons = [x for each in report.skipped.values() for x in each.split("; ") if x.startswith(graphs.NOT_REPLAYED)]
    assert bool(reasons) != bool(report.fused["graphs"]), report
    return reasons[0].removeprefix(graphs.NOT_REPLAYED) if reasons else None


def warmed(plain, batch, autocast=None, **options):
    model = patched_copy(plain, graphs=True, **options)
    for _ in range(UNTIL_CAPTURED):
        step(model, autocast, **batch)
    assert why_not(model) is None
    return model


def with_lora(model, **settings):
    torch.manual_seed(0)
    settings = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def checkpointed(model, reentrant=False, **options):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant} | options)
    return model


def half_frozen(model):
    nn.ModuleList([model.model.embed_tokens, model.model.layers[0]]).requires_grad_(False)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


MODELS = {
    "llama": lambda: tiny_model(num_hidden_layers=3),
    "windows": lambda: tiny_model("gemma3_text"),
    "eager attention with a softcap": lambda: tiny_model("gemma2", attn_implementation="eager"),
    "learned positions": lambda: tiny_model("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
    "masks that a multimodal model makes": lambda: tiny_model("gemma3"),
    "a gated delta net": lambda: tiny_hybrid(use_cache=False),
    "checkpointing": lambda: checkpointed(tiny_model("qwen3")),
    "reentrant checkpointing": lambda: checkpointed(tiny_model("gemma3_text"), reentrant=True),
    "LoRA": lambda: with_lora(tiny_model()),
    "frozen lower layers": lambda: half_frozen(tiny_model()),
}
# The first of each is captured. The others have other rows, lengths and positions.
BATCHES = {
    "padded": lambda device: [padded(device=device), padded("left", (9, 30), device, seed=1)],
    "full": lambda device: [tiny_batch(2, 9, device=device), tiny_batch(3, 17, seed=1, device=device)],
    "one row": lambda device: [tiny_batch(1, length, device=device) for length in (9, 128, 30)],
    "packed": lambda device: [packed(device=device), packed(((2, 9, 3, 6), (8, 12)), device)],
}
CASES = [(model, layout) for model in MODELS for layout in ("padded", "full")]
CASES += [(model, layout) for model in ("llama", "windows") for layout in ("one row", "packed")]


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_one_capture_serves_every_batch_of_its_bucket(model, layout, device, captures):
    plain, batches = MODELS[model]().to(device), BATCHES[layout](device)
    patched, count = warmed(plain, batches[0]), len(captures)
    for batch in batches:
        assert_steps_alike(patched, plain, batch)
        assert why_not(patched) is None and len(captures) == count


def test_the_kernels_with_experts(device, monkeypatch):
    """The experts' PyTorch code reads its routing on the host. The emulation sees kernels only as registered ops."""
    monkeypatch.setattr(graphs, "bucket_of", lambda tokens: 16)
    monkeypatch.setattr(segment, "is_traced", modes.is_traced)
    plain = tiny_model("qwen3_moe", num_hidden_layers=1, mlp_only_layers=[], output_router_logits=False).to(device)
    with kernels_on_cpu(device.type == "cpu"):
        patched = warmed(plain, padded(lengths=(7, 4), device=device), loss=False, unpad=True)
        assert_steps_alike(patched, plain, padded("left", (3, 6, 5), device, seed=1))
    assert why_not(patched) is None and tigon.explain(patched).fused["experts"]


@pytest.mark.skipif("gemma4_text" not in transformers.CONFIG_MAPPING, reason="this transformers has no Gemma 4")
def test_layers_that_share_keys_and_values(device):
    sizes = {"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 211}
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4, "sliding_window": 4}
    plain = tiny_model("gemma4_text", num_kv_shared_layers=2, use_cache=False, **sizes | kinds).to(device)
    batches = BATCHES["padded"](device)
    assert_steps_alike(patched := warmed(plain, batches[0]), plain, batches[1])
    assert why_not(patched) is None


def test_a_hybrid_keeps_packed_samples_apart(device):
    plain, batches = tiny_hybrid().to(device), BATCHES["packed"](device)
    assert_close(step(warmed(plain, batches[0]), **batches[1]), step(patched_copy(plain), **batches[1]))


def test_under_autocast_with_weights_that_change(device):
    plain, batch = tiny_model().to(device), padded(device=device)
    patched = warmed(plain, batch, torch.bfloat16)
    for model in (plain, patched):
        torch._foreach_mul_([weight.data for weight in model.parameters()], 1.5)
    assert_steps_alike(patched, plain, batch, torch.bfloat16)
    assert why_not(patched) is None
    assert_steps_alike(patched, plain, batch)


def test_fp8(device):
    with force_limits(fp8_width=0, worth_rebuilding=0):
        plain, batch = tiny_model().to(device), tiny_batch(2, 64, device=device)  # no filler moves a block's scale
        patched = warmed(plain, batch, fp8=True)
        found, unrounded, fp8 = step(patched, **batch), step(plain, **batch), tigon.explain(patched).fused["fp8"]
        expected = step(patched_copy(plain, fp8=True), **batch)
    assert len(fp8) == 14
    assert all((found[name] - x).norm() <= 0.1 * (unrounded[name] - x).norm() for name, x in expected.items())


def test_qlora_and_a_weight_that_is_quantised_anew(device, tmp_path):
    tiny_model("qwen2", hidden_size=64, intermediate_size=192).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    plain = load(tmp_path, quantization_config=config, dtype=torch.float32, device_map=device)
    plain, batch = with_lora(checkpointed(plain)).train(), padded(device=device)
    patched = warmed(plain, batch)
    assert_close(step(patched, **batch), step(plain, **batch))
    for model in (plain, patched):
        state = next(x for x in model.modules() if isinstance(x, bitsandbytes.nn.Linear4bit)).weight.quant_state
        state.state2.absmax, state.offset = 2 * state.state2.absmax, 2 * state.offset
    assert_close(step(patched, **batch), step(plain, **batch))
    assert why_not(patched) == CHANGED


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_draws_afresh_and_backward_has_the_same_masks(checkpointing, device):
    plain = with_lora(checkpointed(tiny_model()) if checkpointing else tiny_model(), lora_dropout=0.5).to(device)
    patched, batch = warmed(plain, padded(device=device)), padded(device=device)

    def two_passes(model):
        model.zero_grad()
        torch.manual_seed(1)
        losses = [model(**batch).loss for _ in range(2)]
        (losses[0] + 2 * losses[1]).backward()
        return gradients(model) | {"losses": torch.stack(losses), "next draw": torch.rand(3, device=device)}

    found = two_passes(patched)
    assert why_not(patched) is None and found["losses"][0] != found["losses"][1]
    assert_close(found, two_passes(patched_copy(plain)))


def test_a_replay_runs_none_of_a_layers_python(device):
    patched, names = warmed(tiny_model().to(device), padded(device=device)), set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_qualname))
    try:
        step(patched, **padded(device=device))
    finally:
        sys.setprofile(None)
    assert "LayerGraph.forward" in names and not names & {"plan", "TigonSegment.forward", "LlamaAttention.forward"}


def test_explain_still_tells_what_the_layers_run(device):
    plain, batch = tiny_model().to(device), padded(device=device)
    step(eager := patched_copy(plain), **batch), step(patched := warmed(plain, batch), **batch)
    assert tigon.explain(patched).fused == tigon.explain(eager).fused | {"graphs": ["model"]}
    assert not tigon.explain(patched).skipped


def test_nothing_that_the_user_holds_is_overwritten(device):
    patched = warmed(tiny_model().to(device), tiny_batch(device=device))
    patched.zero_grad()
    (output := patched(**tiny_batch(device=device), skip_logits=False)).loss.backward()
    held = [output.loss, output.logits, output.past_key_values.layers[1].keys, *[x.grad for x in patched.parameters()]]
    before = [x.clone() for x in held]
    step(patched, **tiny_batch(seed=1, device=device), skip_logits=False)
    assert why_not(patched) is None and all(map(torch.equal, held, before))


def accumulate(model, batches):
    for batch in batches:
        model(**batch).loss.backward()


def forwards_first(model, batches):
    sum([model(**batch).loss * (at + 1) for at, batch in enumerate(batches)]).backward()


def in_another_order(model, batches):
    losses = [model(**batch).loss for batch in batches]
    for at in (1, 2, 0):
        losses[at].backward()


def backward_twice(model, batches):
    loss = model(**batches[0]).loss
    loss.backward(retain_graph=True)
    model(**batches[1]).loss.backward()
    (3 * loss).backward()


def evaluation_before_backward(model, batches):
    loss = model(**batches[0]).loss
    with torch.no_grad():
        model.eval()(**batches[1])
    model.train()(**batches[2])  # and no backward
    loss.backward()


def with_kept_gradients(model, batches):
    for batch in batches:
        model.zero_grad(set_to_none=False)
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def through_the_cache(model, batches):
    ids = batches[0]["input_ids"][:1, :7]
    cache = model(input_ids=ids, use_cache=True).past_key_values
    model(input_ids=ids, labels=ids, past_key_values=cache).loss.backward()
    model(**batches[0]).loss.backward()


def weights_swapped_between_the_passes(model, batches):
    loss, weight = model(**batches[0]).loss, model.model.layers[1].mlp.up_proj.weight
    own, weight.data = weight.data, torch.zeros_like(weight)
    loss.backward()
    weight.data = own


@pytest.mark.parametrize(
    "loop",
    [
        accumulate, forwards_first, in_another_order, backward_twice, evaluation_before_backward, with_kept_gradients,
        through_the_cache, weights_swapped_between_the_passes,
    ],
)  # fmt: skip
def test_any_loop_gets_the_plain_gradients(loop, device):
    """The batches are of two buckets, whose graphs lie in the same memory."""
    batches = [padded(device=device), padded("left", (90, 50), device, seed=1), padded(seed=2, device=device)]
    patched = warmed(plain := tiny_model(num_hidden_layers=3).to(device), batches[1])
    accumulate(patched, [batches[0]] * UNTIL_CAPTURED)
    for model in (plain, patched):
        model.zero_grad()
        loop(model, batches)
    assert why_not(patched) is None
    assert_close(gradients(patched), gradients(plain))


def test_autograd_still_refuses_what_it_would(device):
    patched, batch = warmed(tiny_model().to(device), tiny_batch(device=device)), tiny_batch(device=device)
    hidden, weight = patched.model(batch["input_ids"])[0], patched.model.layers[0].mlp.up_proj.weight
    with torch.no_grad():
        weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hidden.sum().backward()


def test_hooks_on_weights_run_once_a_step(device):
    patched, seen = patched_copy(tiny_model().to(device), graphs=True), []
    patched.model.layers[0].mlp.up_proj.weight.register_hook(seen.append)
    accumulate(patched, [padded(device=device)] * 4)
    assert why_not(patched) is None and len(seen) == 4


def first(model):
    return model.get_base_model().model.layers[1]


def replace_a_weight(model, monkeypatch):
    norm = first(model).input_layernorm
    norm.weight = nn.Parameter(2 * norm.weight.detach(), requires_grad=False)


def move_a_weight(model, monkeypatch):
    weight = first(model).mlp.up_proj.lora_B.default.weight
    weight.data = 2 * weight.data


def replace_a_module(model, monkeypatch):
    first(model).mlp.act_fn = nn.Tanh()


def replace_code(model, monkeypatch):
    module = sys.modules[type(first(model)).__module__]
    monkeypatch.setattr(module, "rotate_half", lambda x: x)


def replace_attention(model, monkeypatch):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setitem(functions._global_mapping, "sdpa", lambda _, q, *a, **k: (q.transpose(1, 2).contiguous(), None))


def switch_the_adapter(model, monkeypatch):
    torch.manual_seed(1)
    model.add_adapter("other", copy.deepcopy(model.active_peft_config))
    model.set_adapter("other")


CHANGES = {
    "a replaced weight": replace_a_weight,
    "a moved weight": move_a_weight,
    "a replaced module": replace_a_module,
    "replaced code": replace_code,
    "replaced attention": replace_attention,
    "another adapter": switch_the_adapter,
    "a hook": lambda model, _: first(model).mlp.register_forward_hook(lambda module, args, y: 2 * y),
    "a thawed weight": lambda model, _: first(model).mlp.up_proj.base_layer.requires_grad_(),
    "a scale": lambda model, _: first(model).mlp.up_proj.scaling.update(default=9.0),
    "a setting": lambda model, _: setattr(first(model).self_attn, "scaling", 1.0),
    "a bias": lambda model, _: first(model).mlp.up_proj.base_layer.register_parameter(
        "bias", nn.Parameter(torch.ones(48, device=model.device))
    ),
    "fewer layers": lambda model, _: model.get_base_model().model.layers.pop(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_never_replayed_stale(change, device, monkeypatch):
    plain, batch = with_lora(tiny_model(use_cache=False)).to(device), padded(device=device)
    patched, before = warmed(plain, batch), step(plain, **batch)
    for model in (plain, patched):
        CHANGES[change](model, monkeypatch)
    expected = step(plain, **batch)
    assert expected.keys() != before.keys() or expected["loss"] != before["loss"]
    for _ in range(2):
        assert_close(step(patched, **batch), expected)


def test_they_are_captured_again_after_a_change_but_ever_more_rarely(device, captures):
    patched = warmed(tiny_model(num_hidden_layers=1).to(device), batch := padded(device=device))

    def step_after_a_move():
        weight = patched.model.layers[0].mlp.up_proj.weight
        weight.data = weight.data.clone()
        step(patched, **batch)

    step_after_a_move()
    assert why_not(patched) == CHANGED
    accumulate(patched, [batch] * 2)
    assert why_not(patched) is None
    captures.clear()
    for _ in range(30):
        step_after_a_move()
    assert len(captures) == 2 * 2  # forward and backward, after pauses of 4 and 8 steps. The next is of 16.


def test_a_replayed_step_leaves_no_tensor_to_the_garbage_collector(device):
    patched, inputs = warmed(tiny_model().to(device), batch := padded(device=device)), []
    apply = layer_graph._apply
    gc.disable()
    try:
        with mock.patch.object(layer_graph, "_apply", lambda *x: inputs.append(weakref.ref(x[3])) or apply(*x)):
            step(patched, **batch)
        assert len(inputs) == 2 and all(x() is None for x in inputs)
    finally:
        gc.enable()


def test_graphs_that_are_given_up_and_weights_that_are_replaced_are_freed(device, captures):
    patched = warmed(tiny_model().to(device), batch := padded(device=device))
    weight = patched.model.layers[1].mlp.up_proj.weight
    (loss := patched(**batch).loss).backward()
    weight.data = weight.data.clone()
    step(patched, **batch)
    gc.collect()
    assert loss.grad_fn is not None and captures[0]() is None


class Scaled(nn.Module):
    """By a number that no guard knows of."""

    def __init__(self):
        super().__init__()
        self.schedule = mock.Mock(scale=2.0)

    def forward(self, x):
        return x * self.schedule.scale


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return x


def with_activation(module):
    model = tiny_model()
    model.model.layers[1].mlp.act_fn = module
    return model


REFUSALS = {
    "cannot guard all that this reads": lambda: with_activation(Scaled()),
    "writes to its inputs, its weights or its buffers": lambda: with_activation(Counting()),
    "asks for router logits": lambda: tiny_model("qwen3_moe"),
    "use_cache=False": lambda: tiny_hybrid(),
    "options of their own": lambda: checkpointed(tiny_model(), determinism_check="none"),
}


@pytest.mark.parametrize("reason", REFUSALS)
@pytest.mark.parametrize("layout", ["padded", "full"])
def test_it_steps_aside_and_says_why(reason, layout, device):
    plain, batch = REFUSALS[reason]().to(device), BATCHES[layout](device)[0]
    patched = patched_copy(plain, graphs=True)
    for _ in range(UNTIL_CAPTURED + 1):
        assert_close(step(patched, **batch), step(plain, **batch))
    assert reason in why_not(patched)
    assert_close(dict(patched.named_buffers()), dict(plain.named_buffers()))


def test_attention_that_was_made_bidirectional_stays_so(device):
    plain, batch = tiny_model().to(device), tiny_batch(device=device)
    patched = warmed(plain, batch)
    for model in (plain, patched):
        model.model.layers[1].self_attn.is_causal = False
    for _ in range(UNTIL_CAPTURED + 3):
        assert_close(step(patched, **batch), step(plain, **batch))
    assert "is_causal" in why_not(patched)


@pytest.mark.parametrize(
    ("context", "inputs", "reason"),
    [
        (torch.no_grad, {}, "no gradients"),
        (BaseTorchDispatchMode, {}, "traced"),
        (torch.autograd.graph.save_on_cpu, {}, "hooks on saved tensors"),
        (contextlib.nullcontext, {"output_hidden_states": True}, "asks for hidden states"),
    ],
)
def test_a_call_that_needs_the_layers_runs_them_and_leaves_the_graphs(context, inputs, reason, device, captures):
    (plain := tiny_model().to(device))(**(batch := tiny_batch(device=device)), **inputs)  # transformers adds hooks
    patched, count = warmed(plain, batch), len(captures)
    with context():
        patched(**batch, **inputs)
    assert reason in why_not(patched)
    step(patched, **batch)
    assert why_not(patched) is None and len(captures) == count


def test_a_graph_that_differs_from_its_layer_is_not_used(device, pool, monkeypatch):
    capture = pool.capture
    monkeypatch.setattr(pool, "capture", lambda self, run: (lambda: torch.manual_seed(5), capture(self, run)[1]))
    monkeypatch.setattr(layer_graph, "borrowed", torch.zeros_like)
    accumulate(patched := patched_copy(tiny_model().to(device), graphs=True), [padded(device=device)] * UNTIL_CAPTURED)
    assert why_not(patched) == "a layer's graph did not give what the layer gives"


def test_only_a_bucket_that_keeps_waiting_for_the_host_is_captured(device, pool, captures):
    patched, batch = patched_copy(tiny_model().to(device), graphs=True), padded(device=device)
    for pool.host_is_slow in (False, True, False, True):
        step(patched, **batch)
    step(patched, **padded(lengths=(90, 50), device=device))
    assert not captures and why_not(patched) == "steps of up to 256 tokens have not been waiting for the host"
    accumulate(patched, [batch] * 2)
    assert why_not(patched) is None


@pytest.mark.parametrize("lengths", [(9,), (9, 9, 9), (9, 100, 150)])
def test_a_step_whose_backward_keeps_the_device_busy_is_not_captured(lengths, device, pool, captures):
    """Its backward counts for each of its forwards, such as the three of a triplet loss."""
    patched = patched_copy(tiny_model().to(device), graphs=True)

    def train(backward_waits):
        for _ in range(UNTIL_CAPTURED + 1):
            pool.host_is_slow = True
            loss = sum(patched(**tiny_batch(2, length, device=device)).loss for length in lengths)
            pool.host_is_slow = backward_waits
            loss.backward()

    train(backward_waits=False)
    assert not captures and "have not been waiting for the host" in why_not(patched)
    train(backward_waits=True)
    train(backward_waits=True)
    assert why_not(patched) is None


def test_small_batches_among_many_that_keep_the_device_busy_are_not_captured(device, pool, captures):
    patched = patched_copy(tiny_model(num_hidden_layers=1).to(device), graphs=True)
    small, large = padded(device=device), padded(lengths=(90, 50), device=device)
    for batch in [large, large, small] * UNTIL_CAPTURED:
        pool.host_is_slow = batch is small
        step(patched, **batch)
    assert not captures and why_not(patched) == "most steps have not been waiting for the host"
    accumulate(patched, [small] * 5)
    assert why_not(patched) is None


def test_the_buckets_are_few_and_the_largest_comes_first_in_their_pool(device, captures, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", 2)
    small, medium, large = (tiny_batch(rows, 100, device=device) for rows in (1, 2, 3))
    patched = warmed(tiny_model().to(device), medium)
    accumulate(patched, [large] * UNTIL_CAPTURED + [medium])
    assert why_not(patched) is None and captures[0]() is None and len({each() for each in captures[4:]}) == 1
    accumulate(patched, [small] * UNTIL_CAPTURED)
    assert why_not(patched) == "2 other sizes of batch have them"


def test_without_the_flag_explain_names_it(device, pool, captures):
    patched, batch = patched_copy(tiny_model().to(device)), padded(device=device)
    accumulate(patched, [batch] * (graphs.HINT_AFTER + 1))  # a forward reports on the steps before it
    assert "graphs=True" in tigon.explain(patched).skipped["model"] and not captures
    pool.host_is_slow = False
    step(patched, **batch)
    assert not tigon.explain(patched).skipped


def raising(error, message):
    """A new one each time, since a traceback that is kept would keep the hidden states."""

    def run(*_):
        raise error(message)

    return run


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_capture_that_runs_out_of_memory_is_given_up(error, device, pool, monkeypatch):
    plain, batch, capture, count = tiny_model().to(device), padded(device=device), pool.capture, iter(range(99))

    def in_the_second_layer(self, run):
        return capture(self, raising(error, "CUDA error: out of memory") if next(count) >= 3 else run)

    monkeypatch.setattr(pool, "capture", in_the_second_layer)
    accumulate(patched := patched_copy(plain, graphs=True), [batch] * graphs.RECURRENCES)
    with pytest.warns(UserWarning, match="gives up its CUDA graphs") as caught:
        for _ in range(3):
            assert_close(step(patched, **batch), step(plain, **batch))
    assert len([x for x in caught if "gives up" in str(x.message)]) == 1 and why_not(patched) == graphs.SHORT


def test_a_capture_that_fails_does_not_end_the_run(device, pool, monkeypatch):
    monkeypatch.setattr(pool, "capture", raising(RuntimeError, "not supported\nDetails"))
    accumulate(patched := patched_copy(tiny_model().to(device), graphs=True), [padded(device=device)] * UNTIL_CAPTURED)
    assert why_not(patched) == "a capture failed with 'not supported'"


def test_they_leave_room_for_an_optimizers_state_until_one_has_stepped(device, pool, monkeypatch):
    patched, batch = patched_copy(tiny_model(vocab_size=2**16).to(device), graphs=True), padded(device=device)
    room = 3 * sum(x.nbytes for x in patched.model.parameters()) // 2
    monkeypatch.setattr(pool, "memory", lambda _: Memory(0, 0, room))
    monkeypatch.setattr(layer_graph.SharedMemory, "bytes", 0)
    graphs._steps().clear()
    with pytest.warns(UserWarning, match="memory is short"):
        accumulate(patched, [batch] * UNTIL_CAPTURED)
    torch.optim.SGD(patched.parameters(), 0.0).step()
    accumulate(patched, [batch] * 2)
    assert why_not(patched) is None


def test_they_make_room_for_a_longer_batch(device, pool, captures, monkeypatch):
    monkeypatch.setattr(pool, "memory", lambda _: Memory(allocated=2**30, peak=2**31, capacity=2**32))
    patched = warmed(tiny_model().to(device), tiny_batch(1, 100, device=device))
    step(patched, **tiny_batch(2, 100, device=device))
    assert captures[0]() is not None
    with pytest.warns(UserWarning, match="memory is short"):
        step(patched, **tiny_batch(8, 100, device=device))
    assert captures[0]() is None


def test_through_trainer_with_evaluation(device, tmp_path):
    tiny_model().save_pretrained(tmp_path)

    def trained(**options):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
        options and tigon.patch(model, **options)
        arguments = {"max_steps": 5, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
        with own_accelerate_state():
            return train(trainer_for(model, tmp_path / "run", max_grad_norm=0.5, **arguments))

    with mock.patch.object(layer_graph, "_apply", wraps=layer_graph._apply) as replays:
        assert_close(trained(graphs=True), trained())
    assert replays.call_count == 2 * (10 - graphs.RECURRENCES)


@pytest.mark.gpu
@pytest.mark.parametrize("flag", [False, True])
def test_a_whole_step_can_still_be_captured_by_hand(flag, device):
    plain, batch = tiny_model(use_cache=False).to(device), tiny_batch(device=device)
    patched = patched_copy(plain, graphs=flag)

    def whole_step():
        patched.zero_grad()
        (loss := patched(**batch).loss).backward()
        return gradients(patched) | {"loss": loss.detach()}

    graph = Graph(whole_step, device)
    batch["input_ids"].copy_(batch["input_ids"].flip(1))
    assert_close(graph(), step(plain, **batch))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_captures_graphs_of_its_own(copied, device):
    twin = copied(warmed(plain := tiny_model().to(device), batch := padded(device=device)))
    for _ in range(UNTIL_CAPTURED):
        assert_close(step(twin, **batch), step(plain, **batch))
    assert why_not(twin) is None


@pytest.mark.parametrize("options", [{"unpad": False}, {"attention": False}])
def test_it_needs_the_batch_as_one_row(options):
    with pytest.raises(ValueError, match="graphs is True, which needs attention=True"):
        tigon.patch(tiny_model(), graphs=True, **options)
