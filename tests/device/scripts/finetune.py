"""Fine-tunes a language model with Trainer and LoRA on a GPU. It knows nothing of ebbtide.

It trains on Python's own help texts, and goes on from the last checkpoint in OUT if there is one.
"""

import argparse
import json
from pydoc_data.topics import topics

import peft
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("out")
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--longest", type=int, default=384, help="tokens in a row")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--stop-after", type=int, help="save a checkpoint at this step, and stop")
args = parser.parse_args()

transformers.enable_full_determinism(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(
    args.model, device_map={"": 0}, dtype=torch.bfloat16
)
lora = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
model = peft.get_peft_model(model, lora)

texts = [text for _, text in sorted(topics.items())]
rows = [
    tokenizer(text, truncation=True, max_length=args.longest - 53 * index % (args.longest // 2))
    for index, text in enumerate(texts)
]


class Stop(transformers.TrainerCallback):
    def on_step_end(self, _, state, control, **__):
        if state.global_step == args.stop_after:
            control.should_save = control.should_training_stop = True


trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        learning_rate=5e-4,
        bf16=True,
        eval_strategy="steps",
        eval_steps=args.steps // 2,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    ),
    train_dataset=rows[args.batch :],
    eval_dataset=rows[: args.batch],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    callbacks=[Stop],
)
lengths = []
model.register_forward_pre_hook(
    lambda _, __, inputs: lengths.append(inputs["input_ids"].shape[1]), with_kwargs=True
)
trainer.train(transformers.trainer_utils.get_last_checkpoint(args.out))
trainer.save_model(f"{args.out}/final")
history = trainer.state.log_history
summary = {
    "peak": torch.cuda.max_memory_reserved(),
    "lengths": lengths,
    "losses": [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry],
}
print(json.dumps(summary))
