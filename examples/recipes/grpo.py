"""TRL's GRPO, with LoRA. Each step first generates, and rewards completions with many letters e.

ebbtide run grpo.py HuggingFaceTB/SmolLM2-135M-Instruct out
"""

import common
import datasets
import peft
import transformers
import trl


def reward(completions: list[str], **_: object) -> list[float]:
    return [float(text.count("e")) for text in completions]


arguments = common.parse_arguments()
transformers.set_seed(0)
prompts = [" ".join(text.split()[: arguments.length // 2]) for text in common.passages()]
config = trl.GRPOConfig(
    num_generations=arguments.batch,
    max_completion_length=arguments.length // 16,
    **common.trainer_options(arguments),
)
trainer = trl.GRPOTrainer(
    arguments.model,
    reward_funcs=reward,
    args=config,
    train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
    peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
)
trainer.train()
trainer.save_model()
