"""Accelerate. After the folder may come `resume`."""

import sys

import accelerate
import common
import torch

accelerator = accelerate.Accelerator(
    cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2
)
model = common.llama()
loader = torch.utils.data.DataLoader(common.texts(192), batch_size=96, num_workers=1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

if "resume" in sys.argv:
    accelerator.load_state(common.output() / "state")
for epoch in range(2 if "resume" in sys.argv else 0, 3):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    if epoch == 1:
        accelerator.save_state(common.output() / "state")
with torch.no_grad():
    common.save((model.state_dict(), model.eval()(**batch).loss))
