"""`tigon.compat.trl` against TRL's fused head itself: every output and option, and what it leaves to TRL."""

import contextlib
import copy
import functools
import inspect
import re
import sys
import warnings
from unittest import mock

import pytest
import torch
from calls import gradients
from patching.compare import assert_as_close, assert_runs_fused
from tiny_models import VOCAB, tiny_batch, tiny_model

import tigon
from tigon.compat.trl.stand_in import agrees

trl = pytest.importorskip("trl")

from stacks.trl_runs import engine_calls, installed  # noqa: E402
from trl.trainer import utils  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("pytorch_path"),
    pytest.mark.filterwarnings("error:Tigon", "error:TRL keeps"),
]

OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def with_head(model_type="llama", settings=None, **options):
    model = tiny_model(model_type, num_hidden_layers=1, **settings or {})
    utils.add_fused_lm_head(model, **{"outputs": OUTPUTS} | options)
    return model


def step(model, **inputs):
    """Every field of the output, and the gradients of a mix of them."""
    output = dict(model(**tiny_batch(device=model.device) | inputs, fused_lm_head=True))
    parameters = dict(model.named_parameters())
    return output | dict(zip(parameters, gradients(output, parameters), strict=True))


def both(model, **inputs):
    with installed(), engine_calls() as calls:
        ours = step(model, **inputs)
    assert (calls.tigon.call_count, calls.trl.call_count) == (1, 0)
    return ours, step(model, **inputs)


def messages(caught):
    return [str(warning.message) for warning in caught if "Tigon" in str(warning.message)]


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "cohere", "granite", "phi"])
def test_every_output_with_a_softcap_a_scale_or_a_bias(model_type, device):
    model = with_head(model_type, temperature=0.6).to(device)
    batch = tiny_batch(device=device)
    batch["labels"][1, 1:5] = model(batch["input_ids"]).logits[1, :4].argmax(-1)
    ours, plain = both(model, **batch)
    assert plain["is_top1"].sum() >= 4
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("names", [["support_ids"], ["score_ids"], ["support_ids", "score_ids"]], ids="+".join)
def test_a_support_and_scored_ids(names, device):
    support = torch.stack([(tiny_batch()["input_ids"] + gap) % VOCAB for gap in (7, 0, 50, 7, 90)], dim=-1)
    support[:, ::2, 3:] = -1  # the other positions name one id twice
    support[1, 3] = -1  # no sampler drew this token
    ids = {"support_ids": support.to(device), "score_ids": support[..., 1:4].to(device)}
    model = with_head(temperature=0.6).to(device)
    ours, plain = both(model, **{name: ids[name] for name in names})
    assert ("score_log_probs" in plain) == ("score_ids" in names)
    assert (plain["loss"] < step(model)["loss"]) == ("support_ids" in names)
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("picked", [False, True], ids=["all-tokens", "scored-tokens"])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_batch_with_few_labels_or_none(picked, labelled, device, monkeypatch):
    """On a GPU, TRL picks the scored tokens before it calls, so there may be none."""
    monkeypatch.setattr(utils, "_use_triton", lambda device: picked)
    labels = torch.full((2, 8), -100, device=device)
    labels[1, 3] = 5 if labelled else -100
    ours, plain = both(with_head().to(device), labels=labels)
    assert any(x.any() for x in ours.values()) == labelled
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize(("body", "head"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
@pytest.mark.parametrize("cast", [False, True])
def test_a_head_of_another_dtype(body, head, cast, device):
    options = {"cast_lm_head_to_fp32": cast, "outputs": ("log_probs", "entropy")}
    model = with_head("phi", **options).to(device, torch.bfloat16).float()
    exact = {name: x.cpu() for name, x in step(model).items() if x.is_floating_point()}
    model.to(body).lm_head.to(head)
    assert_as_close(*both(model), exact, torch.bfloat16)


@pytest.mark.parametrize(("outputs", "stats"), [(("log_probs",), ()), (("log_probs", "is_top1"), ("predicted",))])
def test_only_what_trl_asks_for_is_computed(outputs, stats):
    with installed(), engine_calls() as calls:
        assert set(step(with_head(outputs=outputs))) & set(OUTPUTS) == set(outputs)
    assert calls.tigon.call_args.kwargs["stats"] == stats


@pytest.mark.parametrize("outputs", [("log_probs",), OUTPUTS], ids=["log_probs", "all"])
def test_the_head_may_be_emptied_before_backward(outputs, device):
    """ZeRO-3 does that to a head which TRL has gathered. The PyTorch path reads the head again in backward."""
    model = with_head("phi", outputs=outputs).to(device)
    plain, parameters = step(model), dict(model.named_parameters())
    with installed():
        output = dict(model(**tiny_batch(device=device), fused_lm_head=True))
        for parameter in model.lm_head.parameters():
            parameter.data = parameter.new_empty(0)
        torch.testing.assert_close(gradients(output, parameters), [plain[name] for name in parameters])


@pytest.mark.parametrize("shape", [(5,), (2, 5)])
def test_statistics_of_logits_that_exist(shape, device):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(*shape, VOCAB, generator=generator).to(device).requires_grad_()
    index = torch.randint(VOCAB, shape, generator=generator).to(device)

    def statistics():
        options = {"temperature": 0.6, "row_mask": (index % 3 > 0).long() if len(shape) > 1 else None}
        found = [*utils.selective_log_softmax_and_entropy(logits, index, **options), utils.entropy_from_logits(logits)]
        return found, gradients(found, {"logits": logits})

    with (
        installed(),
        mock.patch.object(utils, "_supports_trl_loss_kernel", return_value=True),  # it would say no on a CPU
        mock.patch("tigon.compat.trl.logprobs.token_stats", wraps=tigon.token_stats) as engine,
    ):
        ours = statistics()
    assert engine.call_count == 2
    torch.testing.assert_close(ours, statistics())


class Wrapped(torch.nn.Parameter):
    """As a quantised weight is."""


def with_wrapped_weight():
    model = with_head()
    model.lm_head.weight = Wrapped(model.lm_head.weight.data)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: with_head(outputs=("log_probs", "variance")), "does not know the output 'variance'"),
        (lambda: with_head("cohere", {"logit_scale": -0.5}), "logit_scale is -0.5"),
        (with_wrapped_weight, "the head's weight is a Wrapped"),
    ],
)
def test_an_option_that_tigon_lacks_stays_on_trl_with_one_warning(build, reason):
    model = build()
    with installed(), engine_calls() as calls, warnings.catch_warnings(record=True, action="always") as caught:
        step(model)
        ours = step(model)
    (message,) = [str(warning.message) for warning in caught if "TRL keeps" in str(warning.message)]
    assert reason in message
    assert (calls.tigon.call_count, calls.trl.call_count) == (0, 2)
    torch.testing.assert_close(ours, step(model), rtol=0, atol=0)


HEAD, ON_LOGITS = utils._ChunkedLogProbFunction, utils._fused_logprob_entropy
TAKES_IDS = "score_ids" in inspect.signature(HEAD.forward).parameters


def changed_head(arguments=None, results=None, gradients=None):
    """TRL's function, as a later TRL might have it. Each change edits a dict or a list in place."""

    class Changed(torch.autograd.Function):
        @staticmethod
        @functools.wraps(HEAD.forward)
        def forward(ctx, *args):
            (given := inspect.signature(HEAD.forward).bind(ctx, *args)).apply_defaults()
            if arguments:
                arguments(given.arguments)
            found = list(HEAD.forward(*given.args))
            if results:
                results(found)
            return tuple(found)

        @staticmethod
        def backward(ctx, *upstream):
            upstream = list(upstream)
            if gradients:
                gradients(upstream)
            return HEAD.backward(ctx, *upstream)

    return Changed


def without(name, idle=None):
    return changed_head(arguments=lambda given: given.update({name: idle}))


def scaled(position):
    def change(upstream):
        if upstream[position] is not None:
            upstream[position] = 1.05 * upstream[position]

    return change


def reversed_output(position):
    """In place, since TRL has marked some as having no gradient."""
    return lambda found: found[position] is None or found[position].copy_(found[position].flip(0).clone())


class WithNewArgument(HEAD):
    @staticmethod
    def forward(ctx, *arguments, top_k=None):
        return HEAD.forward(ctx, *arguments)


CHANGED_HEADS = {
    "argument": (WithNewArgument, "takes arguments that Tigon does not know"),
    "temperature": (without("temperature", 1.0), "gives other values"),
    "softcap": (without("final_logit_softcapping"), "gives other values"),
    "logit_scale": (without("logit_scale", 1.0), "gives other values"),
    **{name: (changed_head(results=reversed_output(i)), "gives other values") for i, name in enumerate(OUTPUTS)},
    "all-outputs": (without("outputs", OUTPUTS), "returns other results"),
    "log_probs-gradient": (changed_head(gradients=scaled(0)), "gives other gradients"),
    "entropy-gradient": (changed_head(gradients=scaled(1)), "gives other gradients"),
}
if TAKES_IDS:
    CHANGED_HEADS |= {
        "support_ids": (without("support_ids"), "gives other values"),
        "score_log_probs": (changed_head(results=reversed_output(5)), "gives other values"),
        "score-gradient": (changed_head(gradients=scaled(5)), "gives other gradients"),
    }


def warnings_of_trl(caught):
    return [str(warning.message) for warning in caught if re.search("Tigon|TRL keeps", str(warning.message))]


@pytest.mark.parametrize(("head", "reason"), CHANGED_HEADS.values(), ids=CHANGED_HEADS)
def test_a_head_that_differs_stays_with_one_warning(head, reason, monkeypatch):
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", head)
    tigon.patch(model := with_head())
    with warnings.catch_warnings(record=True, action="always") as caught, installed(), engine_calls() as calls:
        tigon.compat.trl.install()
        step(model)
        ours = step(model)
    (message,) = warnings_of_trl(caught)
    assert f"the fused head in TRL {trl.__version__} {reason}" in message and not calls.tigon.called
    with warnings.catch_warnings(action="ignore"):  # that `install` was not called
        torch.testing.assert_close(ours, step(model), rtol=0, atol=0)


def test_a_later_trl_with_the_same_head_is_served(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "3.0.0")
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", changed_head())
    torch.testing.assert_close(*both(with_head()))


def test_a_head_that_cannot_be_checked_stays(monkeypatch):
    def refuse_small_chunks(given):
        assert given["chunk_size"] > 1000

    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", changed_head(arguments=refuse_small_chunks))
    with installed(), engine_calls() as calls, pytest.warns(UserWarning, match="fails on a small test"):
        step(with_head())
    assert not calls.tigon.called


@pytest.mark.gpu
def test_a_head_that_needs_a_gpu_is_checked_there(device, monkeypatch):
    def refuse_the_cpu(given):
        assert not given["hidden"].is_cpu

    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", changed_head(arguments=refuse_the_cpu))
    torch.testing.assert_close(*both(with_head().to(device)))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda logits, index, temperature=1.0, row_mask=None, k=0: ON_LOGITS(logits, index), "takes arguments"),
        (lambda logits, index, temperature=1.0, row_mask=None: ON_LOGITS(logits, index, temperature), "gives other v"),
        (
            lambda logits, index, temperature=1.0, row_mask=None: ON_LOGITS(logits, index, 1.0, row_mask),
            "gives other v",
        ),
        (
            lambda logits, index, temperature=1.0, row_mask=None: ON_LOGITS(
                2 * logits - logits.detach(), index, temperature, row_mask
            ),
            "gives other gradients",
        ),
    ],
    ids=["argument", "row_mask", "temperature", "gradient"],
)
def test_a_kernel_on_logits_that_differs_stays_and_the_head_is_still_served(function, reason, device, monkeypatch):
    monkeypatch.setattr(utils, "_fused_logprob_entropy", function)
    logits, index = torch.eye(4, 8, device=device), torch.arange(4, device=device)
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        installed(),
        engine_calls() as calls,
        mock.patch("tigon.compat.trl.logprobs.token_stats") as engine,
    ):
        for _ in range(2):
            torch.testing.assert_close(utils._fused_logprob_entropy(logits, index), ON_LOGITS(logits, index))
        step(with_head().to(device))
    (message,) = warnings_of_trl(caught)
    assert f"the kernel on logits in TRL {trl.__version__} {reason}" in message
    assert calls.tigon.called and not engine.called


def test_a_kernel_on_logits_with_another_default_keeps_it(device, monkeypatch):
    def cooler(logits, index, temperature=0.5, row_mask=None):
        return ON_LOGITS(logits, index, temperature, row_mask)

    monkeypatch.setattr(utils, "_fused_logprob_entropy", cooler)
    logits, index = torch.eye(4, 8, device=device), torch.arange(4, device=device)
    with warnings.catch_warnings(record=True, action="always") as caught, installed():
        torch.testing.assert_close(utils._fused_logprob_entropy(logits, index), cooler(logits, index))
    assert len(warnings_of_trl(caught)) == 1


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def refuse_to_save(x):
    raise AssertionError("the check saved a tensor for the caller's backward")


AMBIENT = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "default-device": lambda: torch.device("meta"),
    "default-dtype": lambda: default_dtype(torch.bfloat16),
    "saved-tensor-hooks": lambda: torch.autograd.graph.saved_tensors_hooks(refuse_to_save, lambda x: x),
}


@pytest.mark.parametrize("ambient", AMBIENT.values(), ids=AMBIENT)
def test_the_check_passes_in_any_mode_and_draws_no_random_number(ambient, device):
    state = torch.get_rng_state()
    with installed(), ambient():
        for name in ("_ChunkedLogProbFunction", "_fused_logprob_entropy"):
            assert agrees(name, device)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_check_passes_under_zero3(device):
    pytest.importorskip("deepspeed")
    with installed(), mock.patch("transformers.integrations.deepspeed.is_deepspeed_zero3_enabled", return_value=True):
        assert agrees("_ChunkedLogProbFunction", device)


@pytest.mark.parametrize(
    ("version", "head", "warns"),
    [("0.24.0", None, False), ("1.9.0", WithNewArgument, False), ("3.0.0", None, True)],
)
def test_a_trl_without_a_fused_head_warns_only_if_it_is_new(version, head, warns, monkeypatch):
    monkeypatch.setattr(trl, "__version__", version)
    monkeypatch.delattr(utils, "_fused_logprob_entropy")
    monkeypatch.delattr(utils, "_ChunkedLogProbFunction")
    if head:
        monkeypatch.setattr(utils, "_ChunkedLogProbFunction", head, raising=False)
    before = dict(vars(utils))
    with warnings.catch_warnings(record=True, action="always") as caught, installed():
        assert vars(utils) == before
    assert ["does not find the fused head" in message for message in warnings_of_trl(caught)] == [True] * warns


def test_installing_twice_is_undone_by_one_uninstall():
    before = dict(vars(utils))
    with installed():
        tigon.compat.trl.install()
        assert vars(utils) != before
    assert vars(utils) == before
    tigon.compat.trl.uninstall()
    assert vars(utils) == before


def test_install_before_trl_is_imported(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "trl"]:
        monkeypatch.delitem(sys.modules, name)
    with installed():
        fresh = sys.modules["trl.trainer.utils"]
        fresh.add_fused_lm_head(model := tiny_model())
        with engine_calls() as calls:
            step(model)
    assert fresh is not utils and calls.tigon.called


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_model_with_both_keeps_each_route(order):
    model = tiny_model()
    plain = copy.deepcopy(model)
    utils.add_fused_lm_head(plain)
    for change in (tigon.patch, utils.add_fused_lm_head)[:: 1 if order == "before" else -1]:
        change(model)
    assert_runs_fused(model)
    shifted = {"labels": None, "shift_labels": tiny_batch()["labels"]}
    with installed():
        ours = step(model, **shifted)
    torch.testing.assert_close(ours, step(plain, **shifted))
    tigon.unpatch(model)
    torch.testing.assert_close(step(model), step(plain), rtol=0, atol=0)


def test_only_trl_and_only_a_fused_loss_bring_the_warning():
    tigon.patch(model := with_head(), loss=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        step(model)
        tigon.patch(model)
        assert model.get_output_embeddings() is model.lm_head
        assert not messages(caught)
        step(model)
    assert len(messages(caught)) == 1


def test_it_compiles_whole():
    """On a CPU. On a GPU, TRL itself picks the scored tokens, by a mask."""
    tigon.patch(model := with_head())
    with installed():
        eager = step(model)
    with installed():  # so the check runs while Dynamo traces
        torch._dynamo.reset()
        model.compile(backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(step(model), eager)
