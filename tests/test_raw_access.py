"""A tensor reads and writes correctly by every route that bypasses the dispatcher."""

import copy
import os
import pickle
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from models import Scored, digest, mlp, noise, train
from support import (
    MiB,
    array_at,
    assert_bit_identical,
    check_against_stock,
    is_swapped,
    pattern,
    run_python,
    squeeze,
    swapped_out,
    tight_session,
)
from torch.utils.data import DataLoader, TensorDataset


def through_pointer(tensor):
    return array_at(tensor.data_ptr(), tensor)


ROUTES = {"numpy": torch.Tensor.numpy, "data_ptr": through_pointer, "dlpack": np.from_dlpack}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("taken", ["before the session", "while resident", "while swapped"])
def test_an_address_stays_good_in_every_state(route, taken):
    expected = pattern().numpy().copy()
    if taken == "before the session":
        tensor = pattern()
        array = ROUTES[route](tensor)
    with tight_session():
        if taken != "before the session":
            tensor = pattern()
            if taken == "while swapped":
                swapped_out(tensor)
            array = ROUTES[route](tensor)
        for _ in range(2):
            swapped_out(tensor)
            assert np.array_equal(array, expected)
            array += 1
            expected += 1
            assert torch.equal(tensor, torch.from_numpy(expected))
            assert not is_swapped(tensor)
            array *= 2  # The copy on disk is now stale, and no operator has said so.
            expected *= 2
        swapped_out(tensor)
        assert torch.equal(tensor, torch.from_numpy(expected))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("loaded", [False, True])
def test_a_system_call_can_fill_a_tensor(route, loaded, tmp_path):
    (tmp_path / "values").write_bytes(pattern(seed=1).numpy().tobytes())
    with tight_session():
        tensor = pattern()
        swapped_out(tensor)
        if loaded:
            tensor.sum()
        with open(tmp_path / "values", "rb", buffering=0) as file:
            assert file.readinto(ROUTES[route](tensor)) == 4 * MiB
        swapped_out(tensor)
        assert_bit_identical(tensor, pattern(seed=1))


def test_no_store_of_another_thread_is_lost_while_its_tensor_moves():
    with tight_session() as session:
        tensor = torch.zeros(MiB, dtype=torch.int32)
        array, stop = tensor.numpy(), threading.Event()

        def count():
            rounds = 0
            while not stop.is_set():
                np.add(array, 1, out=array)
                rounds += 1
            return rounds

        with ThreadPoolExecutor() as pool:
            counter = pool.submit(count)
            try:
                for _ in range(20):
                    swapped_out(tensor)
                    tensor.sum()
            finally:
                stop.set()
        assert tensor.min() == tensor.max() == counter.result()
    assert session.stats().swapped_in_bytes >= 20 * 4 * MiB


def test_threads_that_each_need_most_of_the_room_take_turns():
    def work(seed):
        kept = [pattern(10, seed + part) for part in range(3)]
        for _ in range(10):
            kept = [*kept[1:], kept[0] * kept[1]]
        return [tensor[::4096].clone() for tensor in kept]

    def program():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(work, range(3)))

    check_against_stock(program, room=56 * MiB)


def test_copies_of_swapped_tensors():
    with tight_session():
        tensor = pattern(2)
        for duplicate in [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]:
            swapped_out(tensor)
            assert_bit_identical(duplicate(tensor), pattern(2))
        swapped_out(tensor)
        assert tensor[:1000].tolist() == pattern(2)[:1000].tolist()
        assert_bit_identical(tensor.share_memory_(), pattern(2))


def test_deepcopy_of_a_model_larger_than_the_room():
    stats = check_against_stock(lambda: copy.deepcopy(mlp(512, 2048, 10)).state_dict())
    assert stats.swapped_out_bytes > 100 * MiB


@pytest.mark.long
def test_saving_three_budgets_of_state_stays_within_the_budget(tmp_path):
    script = f"""
        import os, torch, support
        def stepped(seeds):
            model = torch.nn.ParameterList(support.pattern(16, seed) for seed in seeds)
            optimizer = torch.optim.Adam(model.parameters())
            for parameter in model:
                parameter.grad = parameter.detach()
            optimizer.step()
            return model.state_dict(), optimizer.state_dict()
        stepped([0])
        with support.tight_session(112 << 20) as session:
            count = 3 * session.stats().budget_bytes // (48 << 20) + 1
            torch.save(stepped(range(count)), "{tmp_path}/state.pt")
        weights, adam = torch.load("{tmp_path}/state.pt", mmap=True)
        assert os.path.getsize("{tmp_path}/state.pt") > 3 * session.stats().budget_bytes
        os.remove("{tmp_path}/state.pt")
        for seed in range(count):
            stock_weights, stock_adam = stepped([seed])
            support.assert_bit_identical(weights[str(seed)], stock_weights["0"])
            support.assert_bit_identical(adam["state"][seed], stock_adam["state"][0])
    """
    run_python(script)


def test_saving_after_a_fork_stays_within_the_budget(tmp_path):
    with tight_session():
        tensors = [pattern(16, seed) for seed in range(16)]
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        torch.save(tensors, tmp_path / "state.pt")
    assert_bit_identical(torch.load(tmp_path / "state.pt"), tensors)


def test_a_checkpoint_loads_within_the_budget(tmp_path):
    torch.save([pattern(8, seed) for seed in range(20)], tmp_path / "state.pt")
    with tight_session():
        for seed, tensor in enumerate(torch.load(tmp_path / "state.pt")):
            assert_bit_identical(tensor, pattern(8, seed))


def test_a_mapped_weight_is_not_taken_for_one_that_can_be_copied_on_write(tmp_path):
    torch.save(pattern(), tmp_path / "weight.pt")
    with tight_session(must_evict=False):
        weight = torch.load(tmp_path / "weight.pt", mmap=True)
        weight.sum()
        with pytest.raises(RuntimeError):  # As in stock.
            torch._lazy_clone(weight)
        assert_bit_identical(weight.add_(1), pattern() + 1)


def test_forked_loader_workers_read_swapped_data_while_training_goes_on():
    def program():
        data = TensorDataset(torch.randn(4096, 256))
        model = Scored(mlp(256, 1024, 6))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            squeeze()
            for (batch,) in DataLoader(data, 1024, num_workers=2, multiprocessing_context="fork"):
                result = train(model, batch.clone, 1, optimizer)
        return result

    check_against_stock(program)


def test_parent_and_child_do_not_see_each_others_stores():
    with tight_session():
        read, written, dropped = pattern(seed=1), pattern(seed=2), [pattern(seed=3)]
        expected = [digest([pattern(seed=seed)]) for seed in (1, 3)]
        swapped_out(read, written, dropped[0])
        wait, proceed = os.pipe()
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                os.read(wait, 1)
                written.zero_()
                same = [digest([read]), digest(dropped)] == expected and not written.any()
                os._exit(0 if same else 1)
            finally:
                os._exit(2)
        try:
            read.numpy()[:] = 5
            dropped.clear()  # Its spill space would be the next to be used.
            swapped_out(pattern(seed=4))
        finally:
            os.write(proceed, b"!")
            os.close(wait), os.close(proceed)
            assert os.waitpid(child, 0)[1] == 0
        assert_bit_identical(written, pattern(seed=2))
        assert read.min() == read.max() == 5


@pytest.mark.parametrize("closes_its_files", [False, True])
def test_a_child_keeps_its_tensors_when_the_spill_file_is_on_overlayfs(closes_its_files, tmp_path):
    """As /tmp is in Docker. There, a mapping of a file does not keep the file's locks."""
    lower, upper, work, merged = folders = [tmp_path / name for name in "luwm"]
    for folder in folders:
        folder.mkdir()
    options = f"lowerdir={lower},upperdir={upper},workdir={work}"
    mount = f'mount -t overlay overlay -o {options} {merged} && exec "$@"'
    as_root = ["--map-root-user"] if os.geteuid() else []
    mounted = ["unshare", "--mount", *as_root, "sh", "-c", mount, "sh"]
    if (probe := subprocess.run([*mounted, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"overlay mounts are refused here: {probe.stderr.strip()}")
    script = f"""
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # Before any thread starts.
        import models, support, torch
        expected = models.digest([support.pattern(seed=1)])
        with support.tight_session(spill_dir="{merged}"):
            support.swapped_out(tensor := support.pattern(seed=1))
            if (child := os.fork()) == 0:
                torch.set_num_threads(1)
                if {closes_its_files}:
                    os.closerange(3, 1024)
                os.kill(os.getppid(), signal.SIGUSR1)
                signal.sigwait([signal.SIGUSR1])
                os._exit(models.digest([tensor]) != expected)
            try:
                signal.sigwait([signal.SIGUSR1])
                del tensor  # Its spill space would be the next to be used.
                support.swapped_out(*[support.pattern(seed=seed) for seed in range(2, 6)])
            finally:
                os.kill(child, signal.SIGUSR1)
            assert os.waitpid(child, 0)[1] == 0, "the child read another tensor's bytes"
    """
    run_python(script, before=mounted)


def test_a_custom_operator_defined_inside_the_session():
    def program():
        with torch.library._scoped_library("ebbtide_test", "FRAGMENT") as library:
            library.define("sneak(Tensor x) -> Tensor")
            library.impl("sneak", lambda x: torch.from_numpy(x.numpy().__iadd__(1) * 2), "CPU")
            tensor = pattern()
            squeeze()
            doubled = torch.ops.ebbtide_test.sneak(tensor)
            assert not is_swapped(tensor)
            squeeze()
        return tensor, doubled

    check_against_stock(program)


def test_an_address_taken_inside_a_custom_operator_takes_system_calls():
    arrays = []

    @torch.library.custom_op("ebbtide_test::lend", mutates_args=())
    def lend(x: torch.Tensor) -> None:
        arrays.append(through_pointer(x))

    with tight_session(), open("/dev/zero", "rb", buffering=0) as zeros:
        lend(tensor := pattern())
        swapped_out(tensor)
        tensor.sum()
        assert zeros.readinto(arrays[0]) == 4 * MiB
        assert not tensor.any()


def test_a_custom_operator_can_be_defined_again():
    def factory(device: torch.device) -> torch.Tensor:
        return pattern()

    def doubler(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    define = torch.library.custom_op("ebbtide_test::again", mutates_args=(), device_types="cpu")
    with tight_session():
        first = define(factory)
        swapped_out(pattern())
        swapped_out(tensor := first(torch.device("cpu")))
        assert_bit_identical(define(doubler)(tensor), pattern() * 2)


def test_under_a_data_limit_a_fork_leaves_swapped_tensors_writable():
    script = """
        import os, resource, support
        resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
        with support.tight_session():
            support.swapped_out(tensor := support.pattern(), other := support.pattern())
            if os.fork() == 0:
                other.numpy()[:] = 1
                os._exit(int(other.numpy().min()))
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 1
            open("/dev/zero", "rb", buffering=0).readinto(tensor.numpy())
            assert not tensor.any()
            support.assert_bit_identical(other, support.pattern())
    """
    run_python(script)


def test_compiled_code_reads_and_writes_swapped_tensors():
    block = torch.compile(lambda x: (x.sin() * x).tanh())

    def program():
        x = leaf = pattern(2).requires_grad_()
        for _ in range(3):
            x = block(x * 1)
            squeeze()
        x.sum().backward()
        return leaf.grad

    check_against_stock(program)


def test_a_real_segmentation_fault_still_kills_the_process():
    script = """
        import ctypes, faulthandler, support
        with support.tight_session():
            support.swapped_out(support.pattern())
            faulthandler.enable()
            support.swapped_out(support.pattern())
            ctypes.string_at(8)
    """
    result = run_python(script, check=False)
    assert result.returncode == -signal.SIGSEGV
    assert result.stderr.count("Fatal Python error") == 1


def test_the_memory_profiler_sees_managed_allocations():
    model = Scored(mlp(256, 1024, 8))
    with torch.profiler.profile(profile_memory=True):
        model(noise(4, 256)())
    with tight_session(), torch.profiler.profile(profile_memory=True) as profile:
        model(noise(1024, 256)())
    allocated = {event.key: event.self_cpu_memory_usage for event in profile.key_averages()}
    assert allocated["aten::gelu"] == 8 * 4 * MiB
