"""Trains a small GPT-2 with transformers' Trainer. On a CPU, the Trainer asks for gloo.

pip install transformers accelerate
ACCEL_PLUGINS_REPLACE=gloo=shm torchrun --standalone --nproc-per-node 2 examples/train_trainer.py
"""

import tempfile

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
counting = [torch.arange(start, start + 8) % 32 for start in range(64)]
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in counting]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=8,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=dataset)
    trainer.train()
    final_loss = trainer.evaluate(dataset)["eval_loss"]

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} rank(s) on cpu with {dist.get_backend()}")
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    for step, loss in enumerate([*losses, final_loss]):
        print(f"step {step} loss {loss:.6f}")
dist.destroy_process_group()
