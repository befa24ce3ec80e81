"""A pretrained language model trains in less room than its loss takes whole."""

import os
from pydoc_data.topics import topics

import pytest
import torch
from support import MiB, check_against_stock

# A model's name or folder. `make test-finetune` sets it.
PRETRAINED = os.environ.get("EBBTIDE_TEST_MODEL")
TOKENS = 2048


@pytest.mark.skipif(PRETRAINED is None, reason="it downloads a model")
def test_full_fine_tuning_gives_stocks_weights():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    text = torch.tensor(tokenizer("\n".join(topics.values())[:40_000]).input_ids)

    def train(tokens=TOKENS):
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
        losses = []
        for batch in text[: 2 * tokens].view(2, 2, -1):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses, model.state_dict()

    train(tokens=16)  # So that its code is no part of the room.
    logits = TOKENS * len(tokenizer) * 4
    stats = check_against_stock(train, room=2 * logits)
    print(f"{logits // MiB} MiB of logits, of which the loss holds 3 at once\n{stats}")
    assert stats.last_step.sliced_bytes >= 2 * logits
