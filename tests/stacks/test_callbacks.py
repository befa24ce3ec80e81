"""When a callback's session starts and ends, and what its automatic budget is."""

import contextlib

import lightning
import pytest
import runs
import torch
import transformers
from support import MiB, assert_bit_identical, budget_with_room, evicted_bytes

import ebbtide
from ebbtide._system import limits
from ebbtide.integrations.lightning import SessionCallback as LightningCallback
from ebbtide.integrations.transformers import SessionCallback as TrainerCallback

GiB = 1024 * MiB
SAMPLES = [{"x": torch.ones(1024)}] * 4


def budget_in_force():
    session = ebbtide.Session.get_active()
    return session and session.stats().budget_bytes


class Model(lightning.LightningModule):
    def __init__(self, in_step=lambda: None, layers=1):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(layers)))
        self.in_step = in_step

    def forward(self, x):
        self.in_step()
        return {"loss": self.layers(x).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def hugging_face(folder, model, callbacks, kind=transformers.Trainer, **options):
    options = {"max_steps": 1, "save_strategy": "no", **options}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", **options)
    return kind(model, arguments, train_dataset=SAMPLES, callbacks=callbacks)


def with_trainer(folder, model, *budgets):
    hugging_face(folder, model, list(map(TrainerCallback, budgets))).train()


def with_own_train_method(folder, model, *budgets):
    class Own(transformers.Trainer):
        def train(self):
            self._inner_training_loop(self._train_batch_size, self.args)

    hugging_face(folder, model, list(map(TrainerCallback, budgets)), Own).train()


def with_lightning(folder, model, *budgets, before=()):
    callbacks = [*before, *map(LightningCallback, budgets)]
    quiet = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=1, logger=False, callbacks=callbacks, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(SAMPLES))


def with_lightning_interrupted_twice(folder, model, *budgets):
    class Impatient(lightning.Callback):
        def on_exception(self, trainer, module, exception):
            raise exception

    with_lightning(folder, model, *budgets, before=[Impatient()])


class Interrupt(BaseException):
    """After a KeyboardInterrupt, Lightning would have this process ignore SIGINT for good."""


def interrupt():
    raise Interrupt


@pytest.mark.parametrize("run", [with_trainer, with_lightning])
def test_an_interrupted_run_leaves_no_session(tmp_path, run):
    with pytest.raises(Interrupt):
        run(tmp_path, Model(interrupt), "20GiB")
    assert ebbtide.Session.get_active() is None


@pytest.mark.parametrize("second", [with_trainer, with_lightning])
@pytest.mark.parametrize("first", [with_own_train_method, with_lightning_interrupted_twice])
def test_a_callback_that_never_heard_of_its_runs_end_yields_to_the_next(tmp_path, first, second):
    with pytest.raises(Interrupt):
        first(tmp_path, Model(interrupt), "20GiB")
    seen = []
    second(tmp_path, Model(lambda: seen.append(budget_in_force())), "10GiB")
    assert seen == [10 * GiB]
    assert ebbtide.Session.get_active() is None


@pytest.mark.parametrize("run", [with_trainer, with_lightning])
def test_a_run_inside_another_leaves_it_its_session(tmp_path, run):
    def inner_run():
        run(tmp_path, Model(lambda: seen.append(budget_in_force())), "10GiB")
        seen.append(budget_in_force())

    seen = []
    run(tmp_path, Model(inner_run), "20GiB")
    assert seen == [20 * GiB] * 2


def test_a_checkpoint_is_loaded_within_the_budget(tmp_path):
    def resumed(model, callback=None):
        trainer = hugging_face(tmp_path, model, [], max_steps=2)
        if callback:
            for name, part in (("model", model), ("optimizer", trainer.create_optimizer())):
                part.register_load_state_dict_pre_hook(
                    lambda *_, name=name: seen.add((name, budget_in_force()))
                )
            trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=True)
        return dict(model.state_dict())

    seen = set()
    hugging_face(tmp_path, Model(layers=12), [], save_strategy="steps", save_steps=1).train()
    expected = resumed(Model(layers=12))
    model = Model(layers=12)
    budget = budget_with_room(48 * MiB)  # The optimizer's state alone is twice that.
    callback = TrainerCallback(budget)
    assert_bit_identical(resumed(model, callback), expected)
    assert seen == {("model", budget), ("optimizer", budget)}
    assert callback.stats().peak_bytes <= budget
    assert evicted_bytes(callback.stats()) > 48 * MiB


def test_lightnings_ranks_share_the_machine(monkeypatch):
    monkeypatch.setattr(limits, "find_limits", lambda root: [limits.Limit("", 64 * GiB, 0, True)])
    trainer = lightning.Trainer(accelerator="cpu", devices=4, num_nodes=2, barebones=True)
    callback = LightningCallback("50%")
    callback.setup(trainer, None, "fit")
    callback.teardown(trainer, None, "fit")
    assert callback.stats().budget_bytes == 8 * GiB
    with contextlib.closing(ebbtide.Session("50%")) as session:
        assert session.stats().budget_bytes == 32 * GiB


TWO_RANKS = """
import sys, ebbtide, lightning, torch
from ebbtide.integrations.lightning import SessionCallback

class Model(lightning.LightningModule):
    def training_step(self, batch):
        budget = ebbtide.Session.get_active().stats().budget_bytes
        open(f"{sys.argv[1]}/budget-{self.global_rank}", "w").write(str(budget))
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    model = Model()
    model.layer = torch.nn.Linear(256, 256)
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[2], max_steps=1, logger=False,
        enable_checkpointing=False, callbacks=list(map(SessionCallback, sys.argv[3:])),
    ).fit(model, torch.utils.data.DataLoader(torch.ones(2, 256)))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (["-m", "ebbtide", "run", "--budget=50%", "--no-recompute"], ["ddp"]),
        ([], ["ddp", "50%"]),
        ([], ["ddp_spawn", "50%"]),
        ([], ["ddp_fork", "50%"]),
    ],
    ids=["run", "callback", "spawned callback", "forked callback"],
)
def test_each_rank_that_lightning_starts_gets_its_share(tmp_path, command, arguments):
    (script := tmp_path / "train.py").write_text(TWO_RANKS)
    runs.launch(*command, script, tmp_path, *arguments)
    budgets = [int(path.read_text()) for path in tmp_path.glob("budget-*")]
    assert budgets == [limits.total_bytes() // 4] * 2
