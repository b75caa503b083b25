"""The process in which Unsloth runs one workload, for `unsloth_peer.py`. Only its documented interface is used."""

import faulthandler
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from tigon.bench import ragged
from tigon.bench.adapting import lora_options
from tigon.bench.comparison import LIBRARIES, Comparison, Figures
from tigon.bench.meter import Meter
from tigon.bench.results import TIGON, UNSLOTH
from tigon.bench.scenarios import Scenario
from tigon.bench.step import Step, Trial, optimizer_for, time_steps

REQUEST, REPLY = "request.pt", "reply.pt"  # in the folder where it runs


class _Traced(Comparison):
    """Prints each failure's traceback, for which a row's note is too short."""

    def attempt(self, implementations: Any, action: Any, context: str = "") -> Any:
        def traced() -> Any:
            try:
                return action()
            except Exception:
                traceback.print_exc()
                raise

        return super().attempt(implementations, traced, context)


def load(unsloth: Any, scenario: Scenario, saved: Path) -> Any:
    loader = unsloth.FastLanguageModel
    checkpointing = {"use_gradient_checkpointing": "unsloth" if scenario.checkpointing else False}
    model, _ = loader.from_pretrained(
        str(saved), max_seq_length=scenario.size, dtype=torch.bfloat16, load_in_4bit=scenario.four_bit, **checkpointing
    )
    return loader.get_peft_model(model, **lora_options(scenario), **checkpointing).train()


def _copy_adapters(model: Any, trial: Trial) -> None:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if odd := {(n, x.shape) for n, x in trained.items()} ^ {(n, x.shape) for n, x in trial.adapters.items()}:
        raise NotImplementedError(f"it trains other adapters than PEFT: they differ in {min(odd)[0]}")
    with torch.no_grad():
        for name, weight in trained.items():
            weight.copy_(trial.adapters[name])


def measure(unsloth: Any, trial: Trial, saved: Path, meter: Meter, rounds: int) -> tuple[Any, dict[str, Figures]]:
    """The results to be judged, or None if there are none, and the figures."""
    comparison, timed, earlier = _Traced(meter, rounds), trial.timed, []
    if isinstance(timed, ragged.Batches):  # no length has been met here, so it gets the very batches of Tigon
        timed, earlier = ragged.Batches(timed.warm_up, {UNSLOTH: timed.timed[TIGON]}), timed.warm_up[:-1]

    def make(*_: object) -> Step:
        _copy_adapters(model := load(unsloth, trial.scenario, saved), trial)
        return Step(model, optimizer_for(model, trial.scenario), trial.scenario)

    def results(_: str, step: Step) -> dict[str, torch.Tensor]:
        for batch in earlier:
            step.results(**batch)
        return {name: x.cpu() for name, x in step.judged(**trial.judged).items()}

    steps = comparison.each(comparison.admit({UNSLOTH: None}), make)
    found = comparison.each(steps, results).get(UNSLOTH)
    meter.release()
    time_steps(comparison, trial.scenario, steps, timed)
    print(comparison.figures)
    return found and {name: x.to(meter.device) for name, x in found.items()}, comparison.figures


def main() -> None:
    faulthandler.enable()
    with open(os.dup(1), "w") as parent:
        os.dup2(2, 1)
        unsloth = importlib.import_module(LIBRARIES[UNSLOTH])  # before transformers and PEFT, as it asks
        print(file=parent)
    if sys.stdin.readline():
        torch.save(measure(unsloth, *torch.load(REQUEST, weights_only=False)), REPLY)


if __name__ == "__main__":
    main()
