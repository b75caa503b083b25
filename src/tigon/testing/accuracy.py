"""Holds a function's outputs and gradients to the accuracy of its PyTorch reference."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tigon.testing.call import Call, Tensors, gradient_name, named_leaves
from tigon.testing.memory import replica, same_bits
from tigon.testing.perturbation import Float64, NoisyFloat64, Perturber
from tigon.testing.rule import SAMPLES, Sample, Tolerance
from tigon.testing.verdict import Result, Verdict


def assert_accurate(fn: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Assert that `fn(*args, **kwargs)` is as accurate as `reference(*args, **kwargs)`, forward and backward.

    `reference` is plain PyTorch, written as a model would write it. Its own distance from a float64 run sets the
    error allowed in each element of each output, and of the gradient of each input that requires one. Both functions
    get copies of the tensors, and `fn` must not write to them or to its upstream gradient.

    Args:
        fn: the function to check. Its outputs must have the shapes, dtypes and devices of the reference's.
        reference: returns a real tensor, or tuples, lists and dicts of real tensors and None.
        args, kwargs: passed to both functions. Tensors may have any shape, and may be nested in tuples, lists and
            dicts. Those with `requires_grad` have their gradients checked.

    Returns:
        None.

    Raises:
        AssertionError: names the tensor, the limit that it exceeded and its worst elements.
        TypeError: if `reference` returns no tensor, or anything but real tensors and None.
        ValueError: if `reference` trains a tensor that is not an argument, such as a module's weight.
    """
    __tracebackhide__ = True
    Yardstick(reference, args, kwargs).check(fn).raise_if_failed()


class Yardstick:
    """Measures the rounding error of `reference` on one input, and then checks any number of functions against it.

    Every forward runs in the autocast state in which the yardstick was made.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        reference: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        seed: int = 0,
        loss_scale: float = 1.0,
    ) -> None:
        self._reference, self._call, self._perturber = reference, Call(reference, args, kwargs), Perturber(seed)
        inputs = _replicas(self._call.inputs)
        outputs = named_leaves("output", self._call.forward(reference, inputs))
        tensors = _tensor_outputs(outputs)
        _refuse_hidden_parameters(tensors, inputs)
        self._output_names = list(outputs)
        self._upstream = {n: self._perturber.normal_like(x, loss_scale) for n, x in tensors.items() if x.requires_grad}
        gradients = self._call.backward(outputs, inputs, _replicas(self._upstream))
        # The reference gives these no gradient, which is the same as zeros.
        self._unused = {gradient_name(n) for n, x in inputs.items() if x.requires_grad} - gradients.keys()
        self._tolerances = self._calibrate(_gather(tensors, inputs, gradients))

    @torch.inference_mode(False)
    def check(self, fn: Callable[..., Any]) -> Result:
        """Runs `fn` forward and backward, and returns a verdict on each output and gradient."""
        inputs, upstream = _replicas(self._call.inputs), _replicas(self._upstream)
        returned = tree_leaves(self._call.forward(fn, inputs))
        if len(returned) != len(self._output_names):
            message = f"has {len(returned)} members, and the reference's has {len(self._output_names)}"
            return Result((Verdict("output", message),))
        outputs = dict(zip(self._output_names, returned, strict=True))
        if mismatches := tuple(self._mismatches(outputs)):
            return Result(mismatches)

        found = outputs | self._call.backward(outputs, inputs, upstream)
        verdicts = [
            tolerance.judge(found[name].detach()) if name in found else Verdict(name, "is missing")
            for name, tolerance in self._tolerances.items()
            if name in found or name not in self._unused
        ]
        verdicts += _overwritten("input", self._call.inputs, inputs)
        verdicts += _overwritten("upstream gradient of", self._upstream, upstream)
        return Result(tuple(verdicts))

    def _mismatches(self, outputs: Mapping[str, Any]) -> Iterator[Verdict]:
        for name, output in outputs.items():
            expected = self._tolerances[name].plain if name in self._tolerances else None
            if _describe(output) != _describe(expected):
                yield Verdict(name, f"is {_describe(output)}, and the reference's is {_describe(expected)}")
            elif name in self._upstream and not output.requires_grad:
                yield Verdict(name, "does not require grad, and the reference's does")

    def _calibrate(self, plain: Tensors) -> dict[str, Tolerance]:
        """Each tensor's tolerance, from runs of the reference with small random changes. `plain` is its normal run."""
        given = (self._call.inputs, self._upstream)
        wide = _mapped(_double, *given)
        exact = self._run(*wide, Float64())
        discrete = self._find_discrete(plain, exact, *wide)
        samples: dict[str, list[Sample]] = {name: [] for name in plain}
        for _ in range(SAMPLES):
            moved = _mapped(self._perturber.jitter, *given)
            jittered, jittered_exact = self._run(*moved), self._run(*_mapped(_double, *moved), Float64())
            noisy = self._run(*_mapped(self._perturber.add_noise, *wide), NoisyFloat64(self._perturber))
            for n in plain:
                samples[n].append(Sample.of(exact[n], noisy[n], jittered[n], jittered_exact[n], discrete.get(n)))
        return {n: Tolerance(n, exact[n], plain[n], samples.pop(n), discrete.get(n)) for n in plain}

    def _find_discrete(self, plain: Tensors, exact: Tensors, inputs: Tensors, upstream: Tensors) -> Tensors:
        """Masks of the discrete elements: integers, and floats with no gradient that tiny noise leaves unchanged."""
        names = [name for name in self._output_names if name in plain and name not in self._upstream]
        discrete = {n: torch.ones_like(plain[n], dtype=torch.bool) for n in names if not plain[n].is_floating_point()}
        if floats := [name for name in names if name not in discrete]:
            nudged = self._run(*_mapped(self._perturber.add_noise, inputs, upstream), Float64())
            discrete |= {name: nudged[name] == exact[name] for name in floats}
        return discrete

    def _run(self, inputs: Tensors, upstream: Tensors, mode: Float64 | None = None) -> Tensors:
        """The reference's outputs and gradients."""
        inputs = {n: x.clone().requires_grad_(self._call.inputs[n].requires_grad) for n, x in inputs.items()}
        upstream = {name: x.clone() for name, x in upstream.items()}
        with mode or contextlib.nullcontext():
            outputs = named_leaves("output", self._call.forward(self._reference, inputs, autocast=mode is None))
            gradients = self._call.backward(outputs, inputs, upstream)
        return _gather(_tensor_outputs(outputs), inputs, gradients)


def _tensor_outputs(outputs: Mapping[str, Any]) -> Tensors:
    tensors = {name: x for name, x in outputs.items() if x is not None}
    if not tensors:
        raise TypeError("reference must return at least one tensor")
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.is_complex():
            raise TypeError(f"reference must return real tensors or None, but its {name} is {_describe(x)}")
    return tensors


def _refuse_hidden_parameters(outputs: Tensors, inputs: Tensors) -> None:
    """Only arguments' gradients are compared, so a wrong one for a module's own weight would pass unseen."""
    known = {id(x) for x in inputs.values()}
    pending, seen = [x.grad_fn for x in outputs.values()], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        if isinstance(leaf := getattr(node, "variable", None), Tensor) and id(leaf) not in known:
            raise ValueError(
                f"reference uses a tensor ({_describe(leaf)}) that requires grad and is not among its arguments, so "
                "that gradient cannot be checked. Pass it as an argument (for a module, through "
                "torch.func.functional_call), or freeze it."
            )


def _gather(outputs: Tensors, inputs: Tensors, gradients: Tensors) -> Tensors:
    """The outputs and gradients in one dict, with zeros for any gradient that did not arrive."""
    zeros = {gradient_name(name): x.new_zeros(()).expand_as(x) for name, x in inputs.items() if x.requires_grad}
    return {name: x.detach() for name, x in (outputs | zeros | gradients).items()}


def _overwritten(role: str, originals: Tensors, copies: Tensors) -> list[Verdict]:
    return [Verdict(f"{role} {n}", "was overwritten") for n, x in originals.items() if not same_bits(x, copies[n])]


def _mapped(how: Callable[[Tensor], Tensor], inputs: Tensors, upstream: Tensors) -> tuple[Tensors, Tensors]:
    return {n: how(x.detach()) for n, x in inputs.items()}, {n: how(x) for n, x in upstream.items()}


def _replicas(tensors: Tensors) -> Tensors:
    return {name: replica(x) for name, x in tensors.items()}


def _double(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return "None" if value is None else f"of type {type(value).__name__}"
