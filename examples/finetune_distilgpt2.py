"""Fine-tunes distilgpt2 for a few steps with transformers and accelerate, on the CPU backend that you name.

pip install transformers accelerate
torchrun --standalone --nproc-per-node 2 examples/finetune_distilgpt2.py shm
"""

import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"

# On a CPU accelerate puts gloo in place of a backend that it doesn't know, but it keeps a group that exists.
dist.init_process_group(sys.argv[1])
accelerator = Accelerator(cpu=True)
accelerator.print(f"{accelerator.num_processes} rank(s) on cpu with {dist.get_backend()}")

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
sentences = [f"Rank {number} passes its part to rank {number + 1}." for number in range(16)]
loader = torch.utils.data.DataLoader(tokenizer(sentences, return_tensors="pt").input_ids, batch_size=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

model.train()
for step, tokens in enumerate(loader):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    accelerator.backward(loss)
    optimizer.step()
    accelerator.print(f"step {step} loss {accelerator.gather(loss.detach()).mean():.6f}")

accelerator.end_training()
