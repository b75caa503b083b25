"""The README and the docs hold: examples run, signatures and commands are the real ones, and links lead somewhere.

A `python` block is an example. A page's examples run in order, on the CPU. A `python signature` block is compared with
the functions that it names, and so is each table of defaults that follows it.
"""

import ast
import contextlib
import functools
import inspect
import os
import re
import shlex
import sys
from operator import attrgetter
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
import torch
import torch.distributed as dist
import transformers
import typer
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from stacks.trainers import own_accelerate_state
from tiny_models import tiny_model
from torch.distributed.tensor import distribute_tensor

import tigon
from tigon.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
COMMANDS = typer.main.get_command(app).commands

every_page = pytest.mark.parametrize("page", PAGES)


@functools.cache
def nodes(page):
    return list(SyntaxTreeNode(MarkdownIt().enable("table").parse(PAGES[page].read_text(encoding="utf-8"))).walk())


def blocks(page, kind):
    return [node for node in nodes(page) if node.type == "fence" and node.info == kind]


def pages_with(kind, but=None):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, kind) and page != but])


def plain_text(node):
    return "".join(part.content for part in node.walk() if part.type in ("text", "code_inline"))


def code_spans(page):
    return [node.content for node in nodes(page) if node.type == "code_inline"]


@every_page
def test_no_block_escapes_the_checks(page):
    """A block with no language shows what a program prints."""
    assert {node.info for node in nodes(page) if node.type == "fence"} <= {"python", "python signature", "sh", ""}
    assert [node.content for node in nodes(page) if node.type == "code_block"] == []
    assert [node.content for node in blocks(page, "") if "tigon." in node.content] == []


# Examples. Three pages need something around theirs.


@contextlib.contextmanager
def a_trainer():
    pytest.importorskip("trl")
    from stacks.trl_runs import engine_calls, save_model, trainer_for

    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(Path("model")))
    with own_accelerate_state(), engine_calls() as calls, mock.patch("gc.collect"):
        yield {"trainer": trainer_for("GRPO", model, "output", max_steps=1, bf16=False)}
    assert calls.tigon.called and not calls.trl.called


@contextlib.contextmanager
def liger_not_imported():
    real = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "liger_kernel"}
    try:
        with mock.patch.dict(os.environ):
            yield {}
        import liger_kernel

        assert Path(liger_kernel.__file__).is_relative_to(Path(tigon.__file__).parent)
    finally:
        tigon.compat.liger.uninstall()
        sys.modules.update(real)


@contextlib.contextmanager
def the_first_of_two_ranks():
    """Its collectives send nothing. `stacks/tensor_parallel` checks the values, on real ranks."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    pytest.importorskip("transformers.distributed.tensor_parallel", reason="this transformers shards in another way")
    tiny_model(num_key_value_heads=2, vocab_size=256).save_pretrained("model")
    unsent = functools.partial(distribute_tensor, src_data_rank=None)  # a scatter would leave the shard unwritten
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with (
            mock.patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE="2"),
            mock.patch("torch.distributed.tensor.distribute_tensor", unsent),
        ):
            yield {
                "torch": torch,
                "tigon": tigon,
                "transformers": transformers,
                "name": "model",
                "mesh": dist.init_device_mesh("cpu", (2,)),
                "weight": torch.randn(64, 16),
                "hidden": torch.randn(8, 16),
                "target": torch.randint(32, (8,)),
            }
    finally:
        dist.destroy_process_group()


AROUND = {"stacks.md": a_trainer, "migration.md": liger_not_imported, "tensor-parallel.md": the_first_of_two_ranks}


def trained(names):
    for value in names.values():
        if isinstance(value, torch.nn.Module):
            yield from value.parameters()
        elif isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad:
            yield value


@pytest.fixture
def offline(tmp_path, monkeypatch, pytorch_path):
    """On the CPU, in an empty folder. A model that is saved there under a Hub name comes before the Hub's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield


def run(page, block, names):
    exec(compile("\n" * (block.map[0] + 1) + block.content, PAGES[page], "exec"), names)


@pages_with("python", but="fine-tuning.md")
@pytest.mark.filterwarnings("error:Tigon", "error:tigon")
def test_examples_run(page, offline):
    tiny_model().save_pretrained("HuggingFaceTB/SmolLM2-135M")
    with AROUND.get(page, lambda: contextlib.nullcontext({}))() as names:
        for block in blocks(page, "python"):
            for x in trained(names):
                x.grad = None
            run(page, block, names)
            if ".backward()" in block.content:
                gradients = [x.grad for x in trained(names) if x.grad is not None]
                assert gradients and all(x.isfinite().all() and x.any() for x in gradients), block.content


@pytest.mark.parametrize("with_trl", [False, True], ids=["trainer", "trl"])
@pytest.mark.parametrize("four_bit", [False, True], ids=["lora", "qlora"])
@pytest.mark.filterwarnings("error:Tigon", "error:tigon")
def test_the_fine_tuning_page_trains_an_adapter_and_loads_it(four_bit, with_trl, offline):
    """The page offers two ways to load a model, and two trainers."""
    pytest.importorskip("trl")
    from peft import get_peft_model_state_dict
    from stacks.trl_runs import WORDS, engine_calls, no_telemetry, save_model

    folder = save_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    template = f"{{% for x in messages %}}{{{{ x.content }}}} {WORDS[2]} {{% endfor %}}"
    (folder / "chat_template.jinja").write_text(template)
    left_out = ["Seq2Seq" if with_trl else "SFTTrainer", *([] if four_bit else ["BitsAndBytesConfig"])]
    names = {}
    with own_accelerate_state(), no_telemetry(), engine_calls() as calls, mock.patch("gc.collect"):
        for block in blocks("fine-tuning.md", "python"):
            if not any(word in block.content for word in left_out):
                run("fine-tuning.md", block, names)

    model = names["model"]
    fused = tigon.explain(model).fused
    assert fused["unpad"] and fused["projections"] and (calls.tigon.called if with_trl else fused["loss"])
    assert getattr(model, "is_loaded_in_4bit", False) == four_bit
    adapter = get_peft_model_state_dict(model)
    assert adapter and all(x.isfinite().all() and x.any() for x in adapter.values())  # each B started from zero
    loaded = get_peft_model_state_dict(names["tuned"])
    torch.testing.assert_close(loaded, adapter, rtol=0, atol=0, check_dtype=False)  # TRL keeps QLoRA's in bf16


# Signatures


def signatures(block):
    """The name and the parameters of each `tigon.name(...)` in a block that holds nothing else but comments."""
    before, *entries = re.split(r"^tigon\.", block.content, flags=re.MULTILINE)
    assert not before, block.content
    return [re.fullmatch(r"([\w.]+)\((.*)\)\s*", re.sub(r"#.*", "", entry), re.DOTALL).groups() for entry in entries]


def assert_real(name, shown, page, implied=()):
    """`**options` stands for keyword arguments that the page names."""
    ours = inspect.signature(attrgetter(name)(tigon)).parameters
    real = {key: x.replace(annotation=x.empty) for key, x in ours.items() if key not in implied}
    told = dict(inspect.signature(eval(f"lambda {' '.join(shown.split())}: None")).parameters)
    if told.pop("options", None):
        words = set(
            re.findall(r"\w+", " ".join([*code_spans(page), *(x.content for x in blocks(page, "python signature"))]))
        )
        real = {key: x for key, x in real.items() if key in told or x.kind != x.KEYWORD_ONLY or key not in words}
    assert inspect.Signature(told.values()) == inspect.Signature(real.values()), name


def defaults_in(table):
    """Each option of a table with the columns Option and Default. A row may hold several."""
    header, *rows = ([plain_text(cell) for cell in row] for row in table.walk() if row.type == "tr")
    if {"Option", "Default"} <= set(header):
        for row in rows:
            options, defaults = (row[header.index(column)].split(", ") for column in ("Option", "Default"))
            yield from zip(options, defaults * len(options) if len(defaults) == 1 else defaults, strict=True)


@pages_with("python signature")
def test_signatures_and_defaults_are_real(page):
    parameters = []
    for node in nodes(page):
        if node.type == "fence" and node.info == "python signature":
            parameters = []
            for name, shown in signatures(node):
                assert_real(name, shown, page)
                parameters += inspect.signature(attrgetter(name)(tigon)).parameters.values()
        elif node.type == "table" and parameters:
            for option, default in defaults_in(node):
                assert {x.default for x in parameters if x.name == option} == {ast.literal_eval(default)}, option


def test_signatures_in_running_text_are_real():
    for page, prefix, names in (("api.md", "nn.", tigon.nn.__all__), ("accuracy.md", "", ["testing.assert_accurate"])):
        calls = [re.fullmatch(rf"(?:tigon\.)?({'|'.join(names)})\((.*)\)", span) for span in code_spans(page)]
        assert any(calls)
        for name, shown in (call.groups() for call in calls if call):
            assert_real(prefix + name, shown, page, implied=("device", "dtype"))


def test_every_public_function_has_a_signature_and_every_module_a_row():
    shown = {name for page in PAGES for block in blocks(page, "python signature") for name, _ in signatures(block)}
    public = [*tigon.__all__, *(f"losses.{name}" for name in tigon.losses.__all__)]
    assert {name for name in public if inspect.isfunction(attrgetter(name)(tigon))} == shown
    assert set(tigon.nn.__all__) <= {span.partition("(")[0] for span in code_spans("api.md")}


# Commands, links and files


@pages_with("sh")
def test_commands_parse(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in "".join(block.content for block in blocks(page, "sh")).splitlines():
        match shlex.split(line, comments=True):
            case ["tigon", name, *arguments]:
                context = COMMANDS[name].context_class(COMMANDS[name], **COMMANDS[name].context_settings)
                _, left_over, _ = COMMANDS[name].make_parser(context).parse_args(arguments)
                assert not left_over, line
            case ["make", target, *_]:
                assert target in targets, line


def test_every_option_of_a_command_is_described():
    described = {option for page in PAGES for option in re.findall(r"-[-\w]+", PAGES[page].read_text(encoding="utf-8"))}
    for name, command in COMMANDS.items():
        for option in (x for x in command.params if x.param_type_name == "option"):
            assert described & {*option.opts, *option.secondary_opts}, (name, option.opts)


def anchors(page):
    """As GitHub makes them."""
    headings = [plain_text(node).lower() for node in nodes(page) if node.type == "heading"]
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    broken = []
    for node in nodes(page):
        if node.type in ("link", "image") and not (url := urlsplit(node.attrs.get("href") or node.attrs["src"])).scheme:
            path = PAGES[page].parent / unquote(url.path or page)
            if not path.exists() or (url.fragment and url.fragment not in anchors(path.name)):
                broken.append(url.geturl())
    assert broken == []


def test_the_readme_links_every_page():
    assert {f"docs/{page}" for page in PAGES if page != "README.md"} <= {
        x.attrs.get("href") for x in nodes("README.md")[1:]
    }


def test_the_source_files_that_are_named_exist():
    """By the end of their path. The others are a user's."""
    files = [
        path.as_posix()
        for folder in ("src", "tests", "docs", "examples", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = {
        name for path in PAGES.values() for name in re.findall(r"\w[\w/]*\.py\b", path.read_text(encoding="utf-8"))
    }
    assert {name for name in named if not any(file.endswith(f"/{name}") for file in files)} == {"train.py"}
