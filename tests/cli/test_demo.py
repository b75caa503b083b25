"""`tigon demo` as a user runs it, on tiny models saved here and with no network."""

import http.server
import itertools
import re
import socket
import sys
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

import tigon
from tigon.bench.architectures import ARCHITECTURES
from tigon.cli import app
from tigon.demo import compare, training
from tigon.demo.batches import draw_samples
from tigon.demo.memory import peak_bytes, weight_bytes
from tigon.demo.text import python_reference, read_text
from tigon.patching import patch
from tigon.runtime.device import force_limits

pytestmark = pytest.mark.usefixtures("pytorch_path")

TINY = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
PROSE = "Déjà vu: the café's \u201cnaïve\u201d menu.\nA second line.\n" * 20


def save_model(folder, config):
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", transformers.LlamaConfig(**TINY))


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(python_reference()[:5000], encoding="utf-8")
    return path


@pytest.fixture(autouse=True)
def point_hub_at(monkeypatch, tmp_path):
    """Sends the Hub's client to a local port, at first a closed one, and gives it an empty cache."""

    def point_at(port):
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(closed.getsockname()[1])
        yield point_at


def demo(*args, exit_code=0):
    result = CliRunner().invoke(app, ["demo", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stderr if exit_code else result.stdout


def curves(output):
    rows = re.findall(r"^ +[\d-]+ +(\d+\.\d{4}) \D+ (\d+\.\d{4}) ", output, re.MULTILINE)
    return [float(plain) for plain, _ in rows], [float(patched) for _, patched in rows]


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"tigon {tigon.__version__}\n"


def test_both_runs_learn_the_same(model, text, device):
    output = demo("--model", model, "--text", text, "--steps", 12)
    plain, patched = curves(output)
    assert len(plain) == 6
    assert plain[-1] < plain[0] - 0.5
    assert patched == pytest.approx(plain, abs=1e-3 if device.type == "cpu" else 5e-2)
    fused, batch = transformers.AutoModelForCausalLM.from_pretrained(model), draw_samples(torch.arange(64), 3, 4, 64)[0]
    patch(fused)
    fused.train()(**batch, use_cache=False)
    assert tigon.explain(fused).fused["unpad"] and str(tigon.explain(fused)) in output
    assert re.search(r"Tokens per second +[1-9][\d,]* +[1-9]", output)
    assert re.search(r"Peak memory +[\d.]+ GB +[\d.]+ GB", output)
    assert ("kernels need a GPU" in output) == (device.type == "cpu")


def test_samples_differ_in_length_and_the_widest_batch_comes_while_memory_is_measured():
    batches = draw_samples(torch.arange(1, 5000), 20, 2, 128)
    widths = [batch["input_ids"].shape[1] for batch in batches]
    assert min(widths) < widths[training.UNTIMED_STEPS - 1] == max(widths) <= 128
    for batch in batches:
        assert batch["labels"][:, 1:].equal(batch["input_ids"].where(batch["attention_mask"].bool(), -100)[:, 1:])


def test_only_real_tokens_count(monkeypatch, model):
    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=itertools.count().__next__))  # a second a step
    batches = draw_samples(torch.arange(200), 3, 4, 128)
    run = training.train(transformers.AutoModelForCausalLM.from_pretrained(model), batches, "plain")
    assert run.tokens_per_second == batches[2]["attention_mask"].sum() < batches[2]["input_ids"].numel()


@pytest.mark.filterwarnings("ignore:Tigon runs slower")
def test_a_card_without_bf16_learns_in_fp16(model, text):
    usual, _ = curves(demo("--model", model, "--text", text, "--steps", 12))
    matmuls = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            matmuls.add((module.weight.dtype, output.dtype))

    with force_limits(kernels=False, bf16=False), torch.nn.modules.module.register_module_forward_hook(note):
        demo("--model", model, "--text", text, "--steps", 3)
    assert (torch.float32, torch.float16) in matmuls
    with force_limits(kernels=False, bf16=False):  # again, since a hook keeps layers from being fused
        output = demo("--model", model, "--text", text, "--steps", 12)
    plain, patched = curves(output)
    assert "in float16, with float32 weights" in output
    assert patched[-1] < patched[0] - 0.5
    assert patched == pytest.approx(plain, abs=1e-2) and plain == pytest.approx(usual, abs=5e-2)


def test_dropout_and_a_short_context(tmp_path, text):
    config = transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2, n_positions=48)
    output = demo("--model", save_model(tmp_path / "gpt2", config), "--text", text, "--steps", 3)
    plain, patched = curves(output)
    assert "x up to 48 tokens" in output
    assert len(plain) == 3
    assert patched == pytest.approx(plain, rel=1e-3)


def test_no_network_offers_random_weights_that_work(monkeypatch):
    message = demo(exit_code=1)
    assert "cannot be reached" in message
    offer = re.search(r"tigon demo (.*)", message)[1].split()
    monkeypatch.setitem(ARCHITECTURES, offer[-1], ARCHITECTURES[offer[-1]] | TINY)
    plain, patched = curves(demo(*offer, "--steps", 5))
    assert plain[-1] < plain[0]
    assert patched == pytest.approx(plain, rel=1e-2)


def test_no_network_uses_the_cache(tmp_path, model, text):
    entry, commit = tmp_path / "cache" / "models--owner--tiny", "0" * 40
    (entry / "refs").mkdir(parents=True)
    (entry / "refs" / "main").write_text(commit)
    (entry / "snapshots").mkdir()
    model.rename(entry / "snapshots" / commit)
    assert "Tokens per second" in demo("--model", "owner/tiny", "--text", text, "--steps", 3)

    (entry / "snapshots" / commit / "model.safetensors").unlink()  # an interrupted download
    assert "cannot be reached" in demo("--model", "owner/tiny", "--text", text, exit_code=1)


@pytest.mark.parametrize(("status", "cause"), [(401, "Check the name"), (404, "Check the name"), (503, "be reached")])
def test_a_hub_that_refuses_is_asked_once(point_hub_at, status, cause):
    requests = []

    class Refuse(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(status)

    with http.server.HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_hub_at(server.server_port)
        message = demo("--model", "owner/typo", exit_code=1)
        server.shutdown()
    assert cause in message
    assert requests == ["/owner/typo/resolve/main/config.json"]


def test_unknown_names():
    assert "neither a folder nor the name" in demo("--model", "./no/such/folder", exit_code=1)
    assert ", ".join(ARCHITECTURES) in demo("--model", "huge", "--random-weights", exit_code=1)


@pytest.mark.parametrize("kind", ["bert", "bart", "t5", "vit"])
def test_not_a_causal_model(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    assert f"a {kind} model, not a causal language model" in demo("--model", tmp_path, exit_code=1)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_checkpoint(model, text, name):
    (model / name).write_text("cut short")
    assert f"Cannot load {model}" in demo("--model", model, "--text", text, exit_code=1)


def test_a_checkpoint_without_a_tokenizer(tmp_path, text):
    transformers.Qwen3Config(**TINY).save_pretrained(tmp_path)
    assert "has no tokenizer" in demo("--model", tmp_path, "--text", text, exit_code=1)


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in demo(exit_code=1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"Hello.", "too short"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not UTF-8 text"),
        (PROSE.encode("utf-16"), "save it as UTF-8"),
        (PROSE.encode("cp1252"), "save it as UTF-8"),
        ("No byte-order mark.".encode("utf-16-le"), "save it as UTF-8"),
    ],
    ids=["missing", "empty", "blank", "short", "binary", "utf-16", "cp1252", "utf-16-le"],
)
def test_unusable_text(tmp_path, model, content, cause):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    assert cause in demo("--model", model, "--text", path, exit_code=1)


def test_text_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(PROSE, encoding="utf-8-sig", newline="\r\n")
    assert read_text(path) == PROSE


def test_names_are_not_markup(model, text):
    odd = model.rename(model.with_name("[bold]:smile:"))
    assert str(odd) in demo("--model", odd, "--text", text, "--steps", 3)
    assert "[/bold]" in demo("--text", "[/bold]", exit_code=1)


def test_output_to_a_windows_pipe(model, text):
    args = ["demo", "--model", str(model), "--text", str(text), "--steps", "3"]
    assert "Peak memory" in CliRunner(charset="cp1252").invoke(app, args, catch_exceptions=False).stdout


def test_a_model_too_large_is_refused_before_its_weights_are_read(model, text):
    transformers.LlamaConfig(**TINY | {"intermediate_size": 2**36}).save_pretrained(model)
    assert "Out of memory: training this model takes" in demo("--model", model, "--text", text, exit_code=1)


def test_the_batch_shrinks_to_fit(monkeypatch, model, text):
    train, sizes = compare.train, []

    def train_one_sequence(model, batches, *rest):
        if (size := len(batches[0]["input_ids"])) > 1:
            raise torch.OutOfMemoryError
        sizes.append(size)
        return train(model, batches, *rest)

    monkeypatch.setattr(compare, "train", train_one_sequence)
    assert "3 steps of 1 x" in demo("--model", model, "--text", text, "--steps", 3)
    assert sizes == [1, 1]


def test_running_out_of_memory(monkeypatch, model, text, device):
    monkeypatch.setattr(compare, "train", lambda *_: torch.empty(2**60, dtype=torch.uint8, device=device))
    assert "Out of memory" in demo("--model", model, "--text", text, exit_code=1)


def test_each_peak_is_its_own(device):
    layer = torch.nn.Linear(256, 256, device=device)

    def peak_of(size):
        return peak_bytes(layer, lambda: [torch.empty(size, dtype=torch.uint8, device=device).size() for _ in range(3)])

    large, small = peak_of(2**26), peak_of(2**12)
    assert large - small == pytest.approx(2**26, rel=0.05)
    assert small >= weight_bytes(layer) + 2**12
