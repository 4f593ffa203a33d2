"""Lightning or `Trainer` in float16, with a GradScaler. `scaled.py FRAMEWORK`

With `IS_OWN`, the step is the program's: manual optimisation, or a subclass's `training_step`.
"""

import math
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

IS_OWN = False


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
            if self.automatic_optimization:
                return self.network(batch)["loss"]
            self.toggle_optimizer(optimiser := self.optimizers()[0])
            optimiser.zero_grad()
            self.manual_backward(self.network(batch)["loss"])
            optimiser.step()
            self.untoggle_optimizer(optimiser)

        def configure_optimizers(self):
            first, *others = self.parameters()
            optimisers = [torch.optim.AdamW(others, 0.1), torch.optim.SGD([first], 0.1)]
            return optimisers[: 1 + IS_OWN]

    module = Module()
    module.network, module.automatic_optimization = network, not IS_OWN
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options.update(
        enable_model_summary=False, gradient_clip_val=int(not IS_OWN), plugins=[precision]
    )
    lightning.Trainer(max_epochs=1, accelerator="cpu", **options).fit(module, DataLoader(data, 2))


def transformers(network, data, scaler):
    import transformers

    options = {"use_cpu": True, "save_strategy": "no", "remove_unused_columns": False}
    options.update(lr_scheduler_type="constant", weight_decay=0.1, disable_tqdm=True)
    settings = transformers.TrainingArguments(
        "run", per_device_train_batch_size=2, num_train_epochs=1, **options
    )

    class Own(transformers.Trainer):
        def training_step(self, model, inputs, *_):
            self.accelerator.backward(loss := model(**inputs)["loss"])
            return loss.detach()

    kind = Own if IS_OWN else transformers.Trainer
    trainer = kind(network, settings, lambda x: {"indices": torch.tensor(x)}, data)
    trainer._get_train_sampler = lambda *_: SequentialSampler(data)
    accelerator = trainer.accelerator  # it has float16 only on a GPU
    accelerator.scaler, accelerator.native_amp = scaler, True
    accelerator.state._mixed_precision = "fp16"
    trainer.train()


def trained(fault, bad, data):
    network, scaler = Network(fault, bad), torch.amp.GradScaler("cpu", 1024)
    globals()[sys.argv[1]](network, data, scaler)
    assert scaler._scale is not None and all(x.requires_grad for x in network.parameters())
    return [x.tolist() for x in network.state_dict().values()]


for IS_OWN, bad in ((False, 0), (False, 4), (True, 4)):  # noqa: B007
    expected = trained(None, bad, [x for x in range(12) if x // 2 != bad // 2])
    for fault in ("nan", "raises"):
        print("as if it had not been there:", trained(fault, bad, list(range(12))) == expected)
