"""`install()`, and the trainers that ask for Liger by a flag."""

import importlib.metadata
import importlib.util
import os
import sys

import pytest
from torch.testing import assert_close

import tigon

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from patching.compare import LAYERS, fused_calls  # noqa: E402
from stacks.trainers import built_logits, own_accelerate_state, train, trainer_for  # noqa: E402
from tiny_models import tiny_model  # noqa: E402

pytestmark = pytest.mark.usefixtures("pytorch_path")


def test_every_spelling_of_an_import_gives_the_adapter(installed):
    import liger_kernel
    import liger_kernel.transformers.rms_norm
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss
    from liger_kernel.chunked_loss.dpo_loss import LigerFusedLinearDPOFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction
    from liger_kernel.transformers import functional, monkey_patch
    from liger_kernel.transformers.model.loss_utils import LigerForCausalLMLoss

    home = tigon.compat.liger
    assert liger_kernel.transformers.rms_norm.LigerRMSNorm is home.transformers.LigerRMSNorm
    assert (
        LigerSiLUMulFunction is liger_kernel.transformers.swiglu.LigerSiLUMulFunction is home.ops.LigerSiLUMulFunction
    )
    assert functional.liger_cross_entropy is home.transformers.functional.liger_cross_entropy
    assert monkey_patch._apply_liger_kernel is home.transformers._apply_liger_kernel
    assert LigerForCausalLMLoss is home.transformers.model.loss_utils.LigerForCausalLMLoss
    assert LigerFusedLinearDPOLoss is home.chunked_loss.LigerFusedLinearDPOLoss
    assert LigerFusedLinearDPOFunction is liger_kernel.chunked_loss.functional.LigerFusedLinearDPOFunction
    assert liger_kernel.functional.rms_norm is home.functional.rms_norm
    assert liger_kernel.utils.infer_device is home.utils.infer_device
    assert "LigerRMSNorm" in dir(liger_kernel.transformers)
    assert importlib.util.find_spec("liger_kernel.ops.rope") is not None
    for name in ("nothing", "ops.nothing", "chunked_loss.nothing", "paths"):
        assert importlib.util.find_spec(f"liger_kernel.{name}") is None


def test_installing_twice_changes_nothing_and_uninstalling_undoes_it(without_liger, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"a{os.pathsep}b")
    finders = list(sys.meta_path)
    tigon.compat.liger.install()
    import liger_kernel

    once = os.environ["PYTHONPATH"], len(sys.meta_path)
    tigon.compat.liger.install()
    assert (os.environ["PYTHONPATH"], len(sys.meta_path)) == once
    assert sys.modules["liger_kernel"] is liger_kernel
    tigon.compat.liger.uninstall()
    assert (os.environ["PYTHONPATH"], sys.meta_path) == (f"a{os.pathsep}b", finders)
    assert "liger_kernel" not in sys.modules


def test_installing_after_the_real_liger_is_an_error_that_changes_nothing(restored):
    real, finders = pytest.importorskip("liger_kernel"), list(sys.meta_path)
    with pytest.raises(RuntimeError, match=r"already imported.*tigon run"):
        tigon.compat.liger.install()
    assert sys.modules["liger_kernel"] is real and sys.meta_path == finders


def test_liger_is_available_although_it_is_not_installed(without_liger, monkeypatch):
    checks = [transformers.utils.is_liger_kernel_available]
    if importlib.util.find_spec("trl"):
        checks.append(importlib.import_module("trl.import_utils").is_liger_kernel_available)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [])
        checks[0].cache_clear()
        assert not any(check() for check in checks)
        tigon.compat.liger.install()
        assert {importlib.metadata.version(name) for name in ("liger_kernel", "liger-kernel")} == {"0.8.7"}
        assert importlib.import_module("liger_kernel").__version__ == "0.8.7"
        assert all(check() for check in checks)
        assert list(importlib.metadata.distributions()) == []


@pytest.mark.parametrize(
    ("config", "features"), [(None, LAYERS), ({"rope": False, "fused_linear_cross_entropy": False}, ["norms", "mlp"])]
)
def test_trainer_takes_the_flag_and_its_config(config, features, installed, tmp_path):
    with own_accelerate_state():
        plain = trainer_for(tiny_model(), tmp_path, gradient_accumulation_steps=2)
        expected, expected_loss = train(plain), plain.evaluate()["eval_loss"]
        options = {"gradient_accumulation_steps": 2, "use_liger_kernel": True, "liger_kernel_config": config}
        trainer = trainer_for(tiny_model(), tmp_path, **options)
        with fused_calls() as calls, built_logits(trainer.model) as built:
            assert_close(train(trainer), expected, rtol=1e-4, atol=1e-5)
            assert trainer.evaluate()["eval_loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert set(calls).intersection(LAYERS) == set(features)
    assert set(built) == {"loss" not in features}


@pytest.mark.filterwarnings("ignore:`use_liger_kernel=True` is deprecated")
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_trl_takes_the_flag_and_its_head_runs_on_tigon(name, installed, tmp_path):
    pytest.importorskip("trl")
    from stacks import trl_runs

    folder = trl_runs.save_model(tmp_path / "model")
    options = {"bf16": False, "scripted": True, "max_steps": 1}
    plain = trl_runs.run(name, folder, "cpu", **options)
    with fused_calls() as calls:
        run = trl_runs.run(name, folder, "cpu", **options, use_liger_kernel=True)
    assert {"norms", "mlp", "rope"} <= set(calls)
    assert run.calls.tigon.called and not run.calls.trl.called
    assert run.metrics == pytest.approx(plain.metrics, rel=1e-4, abs=1e-5)
    assert_close(run.gradients, plain.gradients)
