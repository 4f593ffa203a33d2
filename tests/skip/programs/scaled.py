"""Lightning or `Trainer` in float16, with a GradScaler. `scaled.py FRAMEWORK`"""

import math
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler


class Network(nn.Module):
    def __init__(self, fault, bad):
        super().__init__()
        torch.manual_seed(0)
        self.fault, self.bad = fault, bad
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, indices):
        fault = self.fault if self.bad in indices else None
        x = torch.stack([indices.sin(), indices.cos(), indices / 9], 1)
        loss = self.layers(x * (math.nan if fault == "nan" else 1)).float().square().mean()
        assert fault != "raises"
        return {"loss": loss}


def lightning(network, data, scaler):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return self.network(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.1)

    module = Module()
    module.network = network
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options.update(enable_model_summary=False, gradient_clip_val=1, plugins=[precision])
    lightning.Trainer(max_epochs=1, accelerator="cpu", **options).fit(module, DataLoader(data, 2))


def transformers(network, data, scaler):
    import transformers

    options = {"use_cpu": True, "save_strategy": "no", "remove_unused_columns": False}
    options.update(lr_scheduler_type="constant", weight_decay=0.1, disable_tqdm=True)
    settings = transformers.TrainingArguments(
        "run", per_device_train_batch_size=2, num_train_epochs=1, **options
    )
    trainer = transformers.Trainer(network, settings, lambda x: {"indices": torch.tensor(x)}, data)
    trainer._get_train_sampler = lambda *_: SequentialSampler(data)
    accelerator = trainer.accelerator  # it has float16 only on a GPU
    accelerator.scaler, accelerator.native_amp = scaler, True
    accelerator.state._mixed_precision = "fp16"
    trainer.train()


def trained(fault, bad, data):
    network, scaler = Network(fault, bad), torch.amp.GradScaler("cpu", 1024)
    globals()[sys.argv[1]](network, data, scaler)
    assert scaler._scale is not None
    return [x.tolist() for x in network.state_dict().values()]


for bad in (0, 4):
    expected = trained(None, bad, [x for x in range(12) if x // 2 != bad // 2])
    for fault in ("nan", "raises"):
        print("as if it had not been there:", trained(fault, bad, list(range(12))) == expected)
