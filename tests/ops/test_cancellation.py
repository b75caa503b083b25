"""Results that are small differences of large numbers, against the textbook formulas in 60 digits.

The specs' cases judge the kernels by Tigon's own PyTorch code. This is the independent check of both.
"""

import mpmath
import pytest
import torch

import tigon
from tigon.ops.divergence.objective import KINDS
from tigon.ops.linear_loss import plain
from tigon.runtime.dispatch import kernels_on_cpu

NOISE = torch.tensor([0.3, -1.1, 0.8, 1.7, -0.4, 0.1])
SPREAD = torch.tensor([0.5, 1.0, -0.7, 0.2, -1.5, 2.0])
SURE = torch.tensor([0.5, 1.0, 27.0, 0.2, -1.5, 2.0])
PAIRS = {
    "both sure": (SURE + NOISE, SURE),
    "student sure": (SURE, SPREAD),
    "near": (25 + SPREAD + 0.002 * NOISE, 25 + SPREAD),
    "near and sure": (SURE + 0.002 * NOISE, SURE),
}


@pytest.fixture(params=["kernels", "pytorch"])
def where(request, device):
    with kernels_on_cpu(request.param == "kernels"):
        yield device if request.param == "kernels" else torch.device("cpu")


def softmax(logits):
    total = sum(map(mpmath.exp, logits))
    return [mpmath.exp(x) / total for x in logits]


def kl(p, q):
    return sum(a * mpmath.log(a / b) for a, b in zip(p, q, strict=True))


def between(q, p, kind, beta):
    pairs = list(zip(q, p, strict=True))
    if kind == "jsd":
        m = [a + beta * (b - a) for a, b in pairs]
        return beta * kl(p, m) + (1 - mpmath.mpf(beta)) * kl(q, m)
    return {"forward_kl": kl(p, q), "reverse_kl": kl(q, p), "total_variation": sum(abs(a - b) for a, b in pairs) / 2}[
        kind
    ]


def textbook(s, t, kind, beta):
    if kind == "cosine":
        return 1 - mpmath.fdot(s, t) / mpmath.sqrt(mpmath.fdot(s, s) * mpmath.fdot(t, t))
    return between(softmax(s), softmax(t), kind, beta)


def assert_exact(function, formula, x, *others, gradient=True, floor=1e-6):
    """The value and each element of the gradient, to four digits or a `floor` of the largest. `formula` takes lists."""
    x = x.clone().requires_grad_()
    value = function(x, *others).sum()
    with mpmath.workdps(60):
        row, *rest = ([mpmath.mpf(number) for number in given.tolist()] for given in (x, *others))
        assert value.item() == pytest.approx(float(formula(row, *rest)), rel=1e-4, abs=0)
        slopes = [
            mpmath.diff(lambda z, i=i: formula([*row[:i], z, *row[i + 1 :]], *rest), row[i]) for i in range(len(x))
        ]
    if gradient:
        expected = pytest.approx(list(map(float, slopes)), rel=1e-4, abs=floor * float(max(map(abs, slopes))))
        assert torch.autograd.grad(value, x)[0].tolist() == expected


@pytest.mark.parametrize(("kind", "beta"), [*((kind, 0.5) for kind in KINDS), ("jsd", 1e-6), ("jsd", 0.99)])
def test_divergences(kind, beta, where):
    def on_a_head(s, t):
        one = s.new_ones(1, 1)
        return tigon.linear_divergence(one, s[:, None], one, t[:, None], kind=kind, beta=beta)

    gradient = kind != "cosine"  # its gradient is left with a rounding of the logits
    for pair in PAIRS.values():
        for function in (lambda s, t: tigon.divergence(s, t, kind=kind, beta=beta), on_a_head):
            assert_exact(
                function, lambda s, t: textbook(s, t, kind, beta), *(x.to(where) for x in pair), gradient=gradient
            )


@pytest.mark.parametrize("kind", KINDS)
def test_divergences_under_a_softcap(kind, where):
    """Capped logits near 20 are rounded by 1e-6, which is a twentieth of their difference in the first pairs.

    The probabilities still come from those logits, which the kernels' tanh moves by up to 1e-5. That sets the floor.
    """
    pairs = [
        (25 + SPREAD + 4e-5 * NOISE, 25 + SPREAD),
        (3 * SURE + 4e-5 * NOISE, 3 * SURE),
        (5 * SPREAD - 70 + 0.002 * NOISE, 5 * SPREAD - 70),
        (3 * SURE + NOISE, 3 * SURE),
        (SURE, SPREAD),
    ]
    if kind == "cosine":  # its ratio of the lengths is rounded, which adds 1e-14 to it
        pairs = [(25 + SPREAD + 0.002 * NOISE, 25 + SPREAD), (SURE, SPREAD)]

    def formula(*rows):
        return textbook(*([30 * mpmath.tanh(x / 30) for x in row] for row in rows), kind, 0.5)

    def on_a_head(s, t):
        one, options = s.new_ones(1, 1), {"student_logit_scale": 0.5, "teacher_logit_scale": 0.5, "kind": kind}
        return tigon.linear_divergence(
            one, 2 * s[:, None], one, 2 * t[:, None], student_softcap=30.0, teacher_softcap=30.0, **options
        )

    for pair in pairs:
        for function in (lambda s, t: tigon.divergence(s, t, kind=kind, softcap=30.0), on_a_head):
            assert_exact(function, formula, *(x.to(where) for x in pair), gradient=kind != "cosine", floor=1e-5)


@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd", "total_variation"])
def test_a_sure_class_whose_score_backward_rounds_another_way(kind, pytorch_path, monkeypatch):
    """PyTorch code cuts forward and backward into other tiles, and a matmul's last bit follows its shape."""
    scores = plain._scores
    monkeypatch.setattr(plain, "_scores", lambda *x: scores(*x).nextafter(torch.tensor(torch.inf)))

    def on_a_head(s, t):
        return tigon.linear_divergence(torch.ones(1, 1), s[:, None], torch.ones(1, 1), t[:, None], kind=kind)

    assert_exact(on_a_head, lambda s, t: textbook(s, t, kind, 0.5), *PAIRS["both sure"])


@pytest.mark.parametrize("add_tail", [True, False])
@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])
def test_a_top_k_near_the_teachers(kind, add_tail):
    def formula(s, t):
        q, p = ([*map(mpmath.exp, x), 1 - sum(map(mpmath.exp, x))] if add_tail else softmax(x) for x in (s, t))
        return between(q, p, kind, 0.5)

    def function(s, t):
        return tigon.losses.top_k_divergence(s, t, torch.arange(6), kind=kind, add_tail=add_tail)

    assert_exact(function, formula, SPREAD - 4 + 0.002 * NOISE, SPREAD - 4)


@pytest.mark.parametrize("target", [0, 2])
def test_a_sure_tokens_softmax_cross_entropy_and_entropy(target, where):
    x, weights, label = SURE.to(where), NOISE.to(where), torch.tensor(target, device=where)
    assert_exact(lambda x, w: tigon.softmax(x) * w, lambda x, w: mpmath.fdot(softmax(x), w), x, weights)
    assert_exact(lambda x: tigon.cross_entropy(x, label), lambda x: -mpmath.log(softmax(x)[target]), x)
    assert_exact(lambda x: tigon.token_stats(x, label).entropy, lambda x: -kl(softmax(x), [1] * 6), x)

    def against_labels(x, p):
        return tigon.token_stats(x, label, token_ids=torch.arange(6, device=where)).token_logprobs * p

    labels = (SURE + NOISE).softmax(0).to(where)
    assert_exact(against_labels, lambda x, p: mpmath.fdot(map(mpmath.log, softmax(x)), p), x, labels)


def test_softmaxs_gradient_in_fp16_counts_probabilities_that_underflow(device):
    """Each of the 199 others has a probability of 2e-8, which rounds to 0."""
    x = torch.zeros(1, 200, dtype=torch.float16, device=device).index_fill(1, torch.tensor([3], device=device), 17.75)
    upstream = torch.full_like(x, 1024).masked_fill(x > 0, 0)
    (found,) = torch.autograd.grad(tigon.softmax(x.requires_grad_()), x, upstream)
    (expected,) = torch.autograd.grad(x.double().softmax(-1), x, upstream.double())
    assert expected[0, 3] < -1e-3
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=1e-7)
