"""Trains a small model with Lightning, which starts two ranks on the CPU backend that you name.

pip install lightning
python examples/train_lightning.py shm
"""

import sys

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def on_train_start(self):
        self.print(f"{self.trainer.world_size} rank(s) on cpu with {torch.distributed.get_backend()}")

    def training_step(self, inputs):
        loss = nn.functional.mse_loss(self.layers(inputs), inputs.sum(dim=1, keepdim=True))
        self.print(f"step {self.global_step} loss {self.all_gather(loss).mean():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=DDPStrategy(process_group_backend=sys.argv[1]),
    max_epochs=2,
    barebones=True,
)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(320, 8), batch_size=16))
