"""Models that the real Trainer and Lightning train in a moment."""

import lightning
import torch
import transformers

TOKENS = torch.arange(64 * 8).view(64, 8) % 29
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
BATCHES = torch.utils.data.DataLoader(TOKENS.float().sin(), 16)


def tiny_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def arguments_for(folder, steps=12, rate=0.02, **more):
    """An epoch has eight steps, and every second step is saved."""
    settings = {"save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True, **more}
    return transformers.TrainingArguments(folder, max_steps=steps, learning_rate=rate, **settings)


class Regression:
    """The methods of a LightningModule, for either of Lightning's two packages."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(8, 4)

    def training_step(self, batch):
        return (self.net(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


class Regressor(Regression, lightning.LightningModule):
    pass
