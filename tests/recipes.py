"""Small models for examples/recipes, which need no download."""

import contextlib
import json
import runpy
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "examples" / "recipes"
NAMES = ["sft_lora", "qlora", "dpo", "grpo", "flux_lora"]


def language_model(folder, *, width=128, layers=4, vocabulary=4096):
    import tokenizers
    import torch
    import transformers

    words = sorted(set((FOLDER.parent / "harbour_log.txt").read_text().split()))
    words = ["<end>", "<unknown>", *words]
    words += [f"{'e' * (number % 5)}{number}" for number in range(vocabulary - len(words))]
    table = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(table, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        eos_token_id=0,
        pad_token_id=0,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def image_model(folder):
    import diffusers
    import torch

    torch.manual_seed(0)
    diffusers.FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=3,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=128,
        pooled_projection_dim=32,
        axes_dims_rope=(16, 24, 24),
    ).save_pretrained(folder)


def command(name, folder, output, *options):
    """It makes the model in `folder`."""
    model = folder / "model"
    if not model.exists():
        image_model(model) if name == "flux_lora" else language_model(model)
    return [str(each) for each in (FOLDER / f"{name}.py", model, folder / output, *options)]


def run_here(arguments):
    """In this process, which saves importing the libraries again. Returns what it has saved."""
    from accelerate.state import AcceleratorState

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(sys.stderr):
        patch.setattr(sys, "argv", arguments)
        # TRL's loss takes a tile of this many tokens by 32,768 words, however small the model.
        patch.setattr("trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE", 128)
        patch.syspath_prepend(FOLDER)
        patch.delitem(sys.modules, "common", raising=False)
        try:
            runpy.run_path(arguments[0], run_name="__main__")
        finally:
            sys.modules.pop("common", None)
            AcceleratorState._reset_state(reset_partial_state=True)
    return saved(Path(arguments[2]))


def saved(folder):
    import safetensors.torch

    results = [
        safetensors.torch.load(path.read_bytes()) for path in sorted(folder.glob("*.safetensors"))
    ]
    results = [dict(sorted(each.items())) for each in results]
    assert any(
        each.any() for result in results for name, each in result.items() if "lora_B" in name
    )
    return results


def write_data_set(folder):
    words = (FOLDER.parent / "harbour_log.txt").read_text().split() * 8
    folder.mkdir(exist_ok=True)
    lines = [json.dumps({"text": " ".join(words[start : start + 800])}) for start in range(32)]
    (folder / "train.jsonl").write_text("\n".join(lines))
