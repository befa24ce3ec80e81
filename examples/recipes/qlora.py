"""TRL's supervised fine-tuning, with LoRA on bitsandbytes' 4-bit weights.

ebbtide run qlora.py HuggingFaceTB/SmolLM2-135M-Instruct out
"""

import common
import datasets
import peft
import torch
import transformers
import trl

arguments = common.parse_arguments()
transformers.set_seed(0)
dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
four_bits = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
)
trainer = trl.SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=dtype, quantization_config=four_bits
    ),
    trl.SFTConfig(max_length=arguments.length, **common.trainer_options(arguments)),
    train_dataset=datasets.Dataset.from_dict({"text": common.passages()}),
    peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
)
trainer.train()
trainer.save_model()
