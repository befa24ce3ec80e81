"""Hugging Face's Trainer. After the folder come any of `lora`, `checkpointing` and `resume`."""

import sys

import common
import peft
import transformers

model = common.llama()
if "lora" in sys.argv:
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)
    )
arguments = transformers.TrainingArguments(
    common.output(),
    use_cpu=True,
    max_steps=3,
    per_device_train_batch_size=96,
    gradient_accumulation_steps=2,
    bf16="lora" not in sys.argv,
    max_grad_norm=0.5,
    gradient_checkpointing="checkpointing" in sys.argv,
    dataloader_num_workers=1,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    report_to="none",
)
trainer = transformers.Trainer(
    model, arguments, train_dataset=common.texts(576), eval_dataset=common.texts(16)
)
resume = str(common.output() / "checkpoint-2") if "resume" in sys.argv else None
trainer.train(resume_from_checkpoint=resume)
common.save(model.state_dict())
