"""An unmodified Trainer script: stock in one go, and under `ebbtide run` with a resume."""

import json
import os
from pathlib import Path

import pytest
import rig
import torch
from support import MiB, assert_bit_identical

SCRIPT = Path(__file__).with_name("scripts") / "finetune.py"
# A model's name or folder. `make test-finetune` sets it.
PRETRAINED = os.environ.get("EBBTIDE_TEST_MODEL")


def save_small_model(folder):
    import tokenizers
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=1024,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=10,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(folder)


@pytest.mark.long
def test_trainer_with_lora_takes_half_the_memory_and_gives_the_same_weights(tmp_path):
    pytest.importorskip("peft")
    from safetensors.torch import load_file

    model = PRETRAINED or tmp_path / "model"
    sizes = [] if PRETRAINED else ["--batch", 8, "--longest", 256, "--steps", 4]
    if not PRETRAINED:
        save_small_model(model)

    def finetune(out, *options, before=()):
        result = rig.run_command(
            *before, SCRIPT, model, tmp_path / out, *sizes, *options, schedule="random"
        )
        print(result.stderr if before else "")
        return json.loads(result.stdout.splitlines()[-1])

    def weights(out):
        return load_file(tmp_path / out / "final" / "adapter_model.safetensors")

    stock = finetune("stock")
    budget = stock["peak"] // 2
    run = ["-m", "ebbtide", "run", "--budget", f"{budget}B"]
    first = finetune("ours", "--stop-after", 5 if PRETRAINED else 2, before=run)
    halfway = weights("ours")
    second = finetune("ours", before=run)
    peaks = [each["peak"] // MiB for each in (stock, first, second)]
    print("MiB at the peak: stock {}, ebbtide {} and {} after the resume".format(*peaks))
    print("lengths", stock["lengths"], "losses", stock["losses"])

    assert len(set(stock["lengths"])) > 2
    assert first["lengths"] + second["lengths"] == stock["lengths"]
    assert max(first["peak"], second["peak"]) <= budget
    assert second["losses"] == stock["losses"]
    assert_bit_identical(weights("ours"), weights("stock"))
    assert not any(torch.equal(halfway[name], final) for name, final in weights("stock").items())
