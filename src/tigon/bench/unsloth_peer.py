"""Unsloth as a peer. Importing it changes transformers, PEFT and PyTorch, so each workload gets a process of its own.

The import is slow. So the processes of several workloads import at once, while this one builds and checks its first
model, and then wait for their turn. `unsloth_process.py` is their side.
"""

import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from tigon.bench.comparison import LIBRARIES, Comparison
from tigon.bench.judging import Judge
from tigon.bench.results import UNSLOTH
from tigon.bench.scenarios import Scenario
from tigon.bench.step import Trial, base_model
from tigon.bench.unsloth_process import REPLY, REQUEST

_AT_ONCE = 5  # waiting processes. Each holds about a gigabyte of the device.
OFFLINE = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
_SHOWN = 8000  # characters at the end of a process's output


class _Process:
    """It writes a line once it has imported, and starts when it reads one. It ends with this process, if not before."""

    def __init__(self, parent: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=parent))  # Unsloth writes files where it runs
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with (self._folder / "output").open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "tigon.bench.unsloth_process"],
                cwd=self._folder,
                env=os.environ | OFFLINE | {"PYTHONPATH": path},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
            )

    @functools.cached_property
    def has_imported(self) -> bool:
        assert self._process.stdout is not None
        return bool(self._process.stdout.readline())

    def ask(self, *request: object) -> Any:
        torch.save(request, self._folder / REQUEST)
        with self._process as process:  # not `communicate`, since a child of its own may keep the pipes open
            if self.has_imported and process.stdin is not None:
                process.stdin.write(b"\n")
        if not (self._folder / REPLY).exists():
            last = self.output().strip().rpartition("\n")[2]
            raise RuntimeError(f"its process ended with status {process.returncode}: {last}")
        return torch.load(self._folder / REPLY, weights_only=False)

    def output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")[-_SHOWN:]

    def end(self) -> None:
        with self._process:
            self._process.kill()


class UnslothPeer:
    def __init__(self, folder: Path, workloads: int) -> None:
        self._folder, self._workloads = folder, workloads
        self._waiting: list[_Process] = []
        self._saved: tuple[str, Any] | None = None  # an architecture, and its config

    def start(self, scenario: Scenario, device: torch.device) -> None:
        """Starts the processes that the next workloads need, and saves this workload's model."""
        if not self._waiting:
            self._waiting += (_Process(self._folder) for _ in range(min(self._workloads, _AT_ONCE)))
        self._workloads -= 1
        with contextlib.suppress(OSError, torch.OutOfMemoryError):  # `measure` tries again, and notes the error
            self.save_model(scenario, device)

    def wait_for_imports(self) -> None:
        """Waits until the processes have imported Unsloth, which would slow whatever is timed."""
        for process in self._waiting:
            _ = process.has_imported

    def measure(self, comparison: Comparison, trial: Trial, judge: Judge) -> None:
        """Checks and times Unsloth. If it gets no figures, its process's output goes to stderr."""
        process, meter = self._waiting[0], comparison.meter

        def run() -> None:
            saved = self.save_model(trial.scenario, meter.device)
            meter.release()
            results, figures = process.ask(trial, saved, meter, comparison.rounds)
            if results is not None:
                error = judge.error_of(UNSLOTH, results)
                for each in figures.values():
                    each.error = error
            comparison.figures |= figures

        comparison.admit({UNSLOTH: None})
        comparison.attempt([UNSLOTH], run)
        if not comparison.is_in(UNSLOTH):
            print(f"{UNSLOTH}'s process wrote:\n{process.output()}", file=sys.stderr)
        self._waiting.pop(0).end()

    def save_model(self, scenario: Scenario, device: torch.device) -> Path:
        """Returns the model's folder, since Unsloth loads only from files. One model is kept on disk."""
        folder = self._folder / "model"
        if self._saved is None or self._saved[0] != scenario.architecture:
            self._saved = None
            shutil.rmtree(folder, ignore_errors=True)
            (model := base_model(scenario, device)).save_pretrained(folder)
            _tokenizer().save_pretrained(folder)
            self._saved = scenario.architecture, model.config
        config = self._saved[1]
        # Or Unsloth would stretch the rotary embedding to the length.
        config.max_position_embeddings = max(config.max_position_embeddings, scenario.size)
        config.save_pretrained(folder)
        return folder

    def end(self) -> None:
        for process in self._waiting:
            process.end()


@contextlib.contextmanager
def unsloth_peer(workloads: int, without: Collection[str]) -> Iterator[UnslothPeer | None]:
    """A peer for so many workloads, or None if Unsloth is absent or left out."""
    if not workloads or UNSLOTH.lower() in without or importlib.util.find_spec(LIBRARIES[UNSLOTH]) is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="tigon-bench-") as folder:
        peer = UnslothPeer(Path(folder), workloads)
        try:
            yield peer
        finally:
            peer.end()


def _tokenizer() -> Any:
    """A tokenizer, because Unsloth loads one with the model. No batch goes through it."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    words = Tokenizer(models.WordLevel({token: index for index, token in enumerate(special.values())}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)
