"""Train LoRA adapters on a 4-bit model, with checkpointing. It needs `pip install peft bitsandbytes`.

python examples/qlora.py HuggingFaceTB/SmolLM2-135M README.md adapters

For long samples, `--offload` keeps the checkpoints' inputs in the host's memory.
"""

from pathlib import Path

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, TrainingArguments

import tigon


def main(
    name_or_path: str,
    text: Path,
    output: Path,
    steps: int = 20,
    length: int = 256,
    lr: float = 1e-3,
    offload: bool = False,
) -> None:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name_or_path)(text.read_text("utf-8")).input_ids)
    held_out, *rows = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, length, length)]

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=torch.bfloat16, quantization_config=nf4)
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    model = get_peft_model(model, lora)
    print(tigon.patch(model, offload=offload))

    # Recent releases of transformers have renamed this option, and warn at its old name.
    renamed = hasattr(TrainingArguments, "activation_checkpointing")
    checkpointing = {"activation_checkpointing" if renamed else "gradient_checkpointing": True}
    arguments = TrainingArguments(
        str(output),
        max_steps=steps,
        learning_rate=lr,
        per_device_train_batch_size=2,
        bf16=True,
        use_cpu=not torch.accelerator.is_available(),
        save_strategy="no",
        **checkpointing,
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=[held_out])
    print(f"before: loss {trainer.evaluate()['eval_loss']:.4f}")
    trainer.train()
    print(f"after: loss {trainer.evaluate()['eval_loss']:.4f}")
    trainer.save_model()


if __name__ == "__main__":
    typer.run(main)
