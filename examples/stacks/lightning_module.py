"""Lightning. After the folder may come `resume`."""

import sys

import common
import lightning
import torch
from torch.utils.data import DataLoader


class Language(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = common.llama()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("loss", self.model(**batch).loss)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


module = Language()
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=3,
    precision="bf16-mixed",
    accumulate_grad_batches=2,
    gradient_clip_val=0.5,
    logger=False,
    callbacks=[
        lightning.pytorch.callbacks.ModelCheckpoint(common.output(), "{epoch}", save_top_k=-1)
    ],
)
trainer.fit(
    module,
    DataLoader(common.texts(192), batch_size=96, num_workers=1),
    DataLoader(common.texts(16), batch_size=16),
    ckpt_path=common.output() / "epoch=1.ckpt" if "resume" in sys.argv else None,
)
common.save(module.state_dict())
