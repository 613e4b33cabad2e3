"""A Lightning module whose batch size the tuner chooses, unless it is given: `tuned_lightning.py [BATCH]`."""

import sys

import lightning
import torch
from common import DEVICE, ROWS, WIDTH, mlp, show


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.batch_size = mlp(), 2
        self.samples = torch.randn(64, ROWS // 16, WIDTH)

    def training_step(self, batch):
        return self.net(batch).sin().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.samples, self.batch_size, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


module = Module()
trainer = lightning.Trainer(
    accelerator=DEVICE, devices=1, max_steps=4, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
if sys.argv[1:]:
    module.batch_size = int(sys.argv[1])
else:
    lightning.pytorch.tuner.Tuner(trainer).scale_batch_size(module, init_val=4, max_trials=4, steps_per_trial=2)
print("batch", module.batch_size)
lightning.seed_everything(1)
trainer.fit(module)
show(module.parameters())
