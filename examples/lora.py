"""Fine-tunes a language model on Python's reference manual, with LoRA under Hugging Face Trainer.

With --optimizer torch, the same run leaves Trainer as it is: the losses match.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import pyrift.transformers


def passages(model_name: str, length: int) -> list[dict[str, list[int]]]:
    text = " ".join("\n".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(model_name)(text, verbose=False).input_ids
    pieces = (tokens[start : start + length] for start in range(0, len(tokens) - length, length))
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    add("--optimizer", choices=["pyrift", "torch"], default="pyrift")
    add("--output", type=Path, default="lora-run", help="for checkpoints; default: %(default)s")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    add("--steps", type=int, default=100)
    add("--save-every", type=int, default=25)
    add("--length", type=int, default=64, help="tokens in a passage")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    set_seed(0)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32),
        LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=128, target_modules="all-linear"),
    )

    trainer = Trainer(
        model,
        TrainingArguments(
            str(arguments.output),
            learning_rate=1e-3,
            weight_decay=0.01,
            max_steps=arguments.steps,
            per_device_train_batch_size=4,
            save_steps=arguments.save_every,
            logging_steps=1,
        ),
        train_dataset=passages(arguments.model, arguments.length),
    )
    if arguments.optimizer == "pyrift":
        pyrift.transformers.prepare(trainer)
    trainer.train(resume_from_checkpoint=arguments.resume)


if __name__ == "__main__":
    main()
