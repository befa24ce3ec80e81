"""examples/recipes on the CPU: stock's bits, in far less memory."""

import pytest
import recipes
import runs
from support import MiB, assert_bit_identical, check_against_stock, evicted_bytes

SMALL = ("--steps=2", "--batch=4", "--length=192")


@pytest.mark.parametrize("name", recipes.NAMES)
def test_a_recipe_has_stocks_bits_in_little_room(name, tmp_path):
    command = recipes.command(name, tmp_path, "out", *SMALL)
    stats = check_against_stock(lambda: recipes.run_here(command), 48 * MiB)
    assert stats.steps == 2
    assert evicted_bytes(stats) > 8 * MiB
    assert (stats.inferred_steps > 0) == (name in ("grpo", "flux_lora"))


@pytest.mark.examples
@pytest.mark.parametrize("name", recipes.NAMES)
def test_a_recipe_runs_with_its_one_command(name, tmp_path):
    options = ("--steps=3", "--batch=8")
    stock = runs.launch(*recipes.command(name, tmp_path, "stock", *options))
    command = recipes.command(name, tmp_path, "ours", *options)
    ours = runs.launch("-m", "ebbtide", "run", "--budget=min", *command)
    assert_bit_identical(recipes.saved(tmp_path / "ours"), recipes.saved(tmp_path / "stock"))
    assert ours.peak <= runs.least_budget(ours) < stock.peak - 100 * MiB


@pytest.mark.examples
@pytest.mark.parametrize("launcher", ["accelerate", "trl"])
def test_the_trainer_that_a_launcher_starts_has_the_budget(launcher, tmp_path):
    def command(output):
        script, model, folder = recipes.command("sft_lora", tmp_path, output)
        if launcher == "accelerate":
            return ["accelerate", "launch", "--cpu", script, model, folder, "--batch=16"]
        recipes.write_data_set(tmp_path / "data")
        options = "--use_peft --use_cpu --bf16=False --max_steps=3 --activation_checkpointing=False"
        places = {
            "model_name_or_path": model,
            "dataset_name": tmp_path / "data",
            "output_dir": folder,
        }
        return ["trl", "sft", *options.split(), *(f"--{key}={places[key]}" for key in places)]

    stock = runs.launch(runs.BIN / command("stock")[0], *command("stock")[1:])
    budget = stock.peak - 200 * MiB
    ours = runs.launch("-m", "ebbtide", "run", f"--budget={budget}", *command("ours"))
    assert_bit_identical(recipes.saved(tmp_path / "ours"), recipes.saved(tmp_path / "stock"))
    assert ours.peak <= budget
    assert ours.errors.count("ebbtide: summary") == ours.errors.count("the budget on RAM") == 1
