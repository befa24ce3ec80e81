"""Real training libraries, unmodified, under `ebbtide run` and with the callbacks."""

import contextlib

import pytest
import runs
import torch
from runs import check_example
from support import MiB, assert_bit_identical, budget_with_room, check_against_stock, evicted_bytes

import ebbtide


@pytest.mark.examples
@pytest.mark.parametrize(
    "example",
    [["trainer.py"], ["trainer.py", "lora"], ["accelerated.py"], ["lightning_module.py"]],
    ids=" ".join,
)
def test_a_stack_fits_and_its_checkpoint_resumes_without_ebbtide(tmp_path, example):
    check_example(tmp_path, *example)
    runs.check_resumes_without_ebbtide(tmp_path, *example)


@pytest.mark.examples
def test_the_trainers_own_checkpointing(tmp_path):
    # Most of its stock peak is the heap's waste, so it may fit with no eviction.
    check_example(tmp_path, "trainer.py", "lora", "checkpointing", must_evict=False)


@pytest.fixture
def common(monkeypatch):
    monkeypatch.syspath_prepend(runs.EXAMPLES)
    return __import__("common")


def with_trainer(common, folder, callbacks, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=2,
        per_device_train_batch_size=64,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **options,
    )
    model = common.llama()
    trainer = transformers.Trainer(
        model, arguments, train_dataset=common.texts(128), callbacks=callbacks
    )
    trainer.train()
    return dict(model.state_dict()), trainer.state.log_history[1]


def test_the_trainers_own_checkpointing_with_less_room_than_a_layer_takes(common, tmp_path):
    def program():
        return with_trainer(common, tmp_path, [], gradient_checkpointing=True)[0]

    assert evicted_bytes(check_against_stock(program, 40 * MiB)) > 64 * MiB


def with_lightning(common, folder, callbacks):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = common.llama()
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, barebones=True, default_root_dir=folder
    )
    trainer.callbacks += callbacks
    trainer.barebones = False
    trainer.fit(module, torch.utils.data.DataLoader(common.texts(128), batch_size=64))
    return dict(module.state_dict()), trainer.callback_metrics


def callback_for(run, *args, **options):
    if run is with_trainer:
        from ebbtide.integrations.transformers import SessionCallback
    else:
        from ebbtide.integrations.lightning import SessionCallback
    return SessionCallback(*args, **options)


@pytest.mark.parametrize("run", [with_trainer, with_lightning])
def test_a_callback_opens_a_session_and_logs_its_statistics(common, tmp_path, run):
    expected, _ = run(common, tmp_path, [])
    budget = budget_with_room(128 * MiB)
    callback = callback_for(run, budget)
    actual, logged = run(common, tmp_path, [callback])
    assert ebbtide.Session.get_active() is None
    assert_bit_identical(actual, expected)
    assert callback.stats().peak_bytes <= budget
    assert evicted_bytes(callback.stats()) > 128 * MiB
    assert logged["ebbtide/swapped_out_bytes"] + logged["ebbtide/dropped_bytes"] > 0


@pytest.mark.parametrize("run", [with_trainer, with_lightning])
def test_a_callback_joins_a_session_that_is_entered(common, tmp_path, run):
    with contextlib.closing(ebbtide.Session()) as session, session:
        _, logged = run(common, tmp_path, [callback_for(run, "2MiB")])
        assert ebbtide.Session.get_active() is session
    assert logged["ebbtide/peak_bytes"] > 0


def test_a_callback_anywhere_in_the_list_reaches_the_trainers_loggers(common, tmp_path):
    import transformers

    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.update(logs)

    seen = {}
    with_trainer(common, tmp_path, [Logger(), callback_for(with_trainer)])
    assert seen["ebbtide/peak_bytes"] > 0


@pytest.mark.parametrize("run", [with_trainer, with_lightning])
def test_a_callback_refuses_bad_options_and_budgets(common, tmp_path, run):
    with pytest.raises(TypeError, match="spill_folder"):
        callback_for(run, spill_folder="x")
    with pytest.raises(ValueError, match="lots"):
        callback_for(run, "lots")
    with pytest.raises(ebbtide.BudgetError):
        run(common, tmp_path, [callback_for(run, "2MiB")])
    assert ebbtide.Session.get_active() is None
