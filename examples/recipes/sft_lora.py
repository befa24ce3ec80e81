"""TRL's supervised fine-tuning, with LoRA.

ebbtide run sft_lora.py HuggingFaceTB/SmolLM2-135M-Instruct out
"""

import common
import datasets
import peft
import transformers
import trl

arguments = common.parse_arguments()
transformers.set_seed(0)
trainer = trl.SFTTrainer(
    arguments.model,
    trl.SFTConfig(max_length=arguments.length, **common.trainer_options(arguments)),
    train_dataset=datasets.Dataset.from_dict({"text": common.passages()}),
    peft_config=peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05),
)
trainer.train()
trainer.save_model()
