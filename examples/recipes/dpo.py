"""TRL's direct preference optimisation, with LoRA. It prefers a passage to its reverse.

ebbtide run dpo.py HuggingFaceTB/SmolLM2-135M-Instruct out
"""

import common
import datasets
import peft
import transformers
import trl

arguments = common.parse_arguments()
transformers.set_seed(0)
pairs = [
    {"prompt": "The log:", "chosen": f" {text}", "rejected": " ".join(["", *text.split()[::-1]])}
    for text in common.passages()
]
trainer = trl.DPOTrainer(
    arguments.model,
    args=trl.DPOConfig(max_length=arguments.length, **common.trainer_options(arguments)),
    train_dataset=datasets.Dataset.from_list(pairs),
    peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
)
trainer.train()
trainer.save_model()
