"""What a host program is promised."""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources

import numpy as np
import psutil
import pytest
from conftest import DEMO, ROOT, TINY_BITNET
from model_files import rewritten, tensor

from ternary import LLM, TernaryError

OPTIONS = {"max_tokens": 30, "seed": 4}
ENDLESS = {"ignore_eos": True, "on_loop": "off"}


def write(llm, prompt="Water is"):
    return llm.generate(prompt, **OPTIONS).tokens


def run_host(code, **environment):
    code = f"DEMO = {str(DEMO)!r}\n" + textwrap.dedent(code)
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment, timeout=300)


def test_closing_or_dropping_a_model_frees_its_threads(many_cpus):
    gc.collect()
    before = set(threading.enumerate())
    with LLM(DEMO, n_threads=3) as llm:
        write(llm)
        assert len(set(threading.enumerate()) - before) == 3
    with pytest.raises(TernaryError, match="closed"):
        write(llm)
    llm.close()
    assert set(threading.enumerate()) <= before
    write(LLM(DEMO, n_threads=3))
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
    assert set(threading.enumerate()) <= before


def test_closing_ends_a_running_stream():
    llm = LLM(DEMO, n_ctx=100_000)
    stream = llm.stream("Water", **ENDLESS)
    next(stream)
    llm.close()
    with pytest.raises(TernaryError, match="closed"):
        stream.wait()


def in_time(function):
    """The outcome of a call on a thread of its own, which a hang cannot keep the tests waiting for."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return lambda: outcome.result(60)


def test_closing_a_stream_wakes_its_reader_on_another_thread(demo):
    go_on = threading.Event()
    stream = demo.stream("Water", stages=[lambda candidates, history: go_on.wait(60) and candidates])
    read = in_time(lambda: list(stream))
    time.sleep(0.05)
    stream.close()
    go_on.set()
    assert read() == []


@pytest.mark.parametrize("where", ["step", "add"])
@pytest.mark.parametrize(("error", "seen"), [(OSError, OSError), (SystemExit, SystemExit), (MemoryError, TernaryError)])
def test_a_failure_on_the_engines_thread_reaches_the_caller(monkeypatch, where, error, seen):
    def broken(*arguments):
        raise error

    with LLM(DEMO) as llm:
        expected, engine = write(llm), llm.loaded.engine()
        with monkeypatch.context() as patch, pytest.raises(seen) as caught:
            patch.setattr(engine._scheduler, where, broken)
            in_time(llm.stream("Water").wait)()
        assert not isinstance(caught.value, TimeoutError)
        assert engine.healthy and write(llm) == expected
    assert not engine.healthy


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_engine_whose_thread_has_died_says_so(monkeypatch):
    with LLM(DEMO) as llm:
        engine = llm.loaded.engine()
        stream = llm.stream([7] * 1000, **ENDLESS)
        monkeypatch.setattr(engine, "_take_turn", lambda: 1 / 0)
        with pytest.raises(TernaryError, match="closed"):
            in_time(stream.wait)()
        assert not engine.healthy
        with pytest.raises(TernaryError, match="closed"):
            in_time(lambda: llm.logits([1]))()


@pytest.mark.parametrize("failure", ["weights", "engine"])
def test_a_failed_load_leaves_the_file_closed_and_unmapped(tmp_path, monkeypatch, failure):
    def no_memory(*arguments):
        raise MemoryError

    changed = [tensor("blk.7.ffn_down.weight", np.zeros((3, 3)))] * (failure == "weights")
    path = rewritten(DEMO, tmp_path / "failing.gguf", tensors=changed)
    monkeypatch.setattr("ternary.model.head.Head.compile", no_memory)
    with pytest.raises(TernaryError) as kept:
        LLM(path)
    process = psutil.Process()
    in_use = [*process.open_files(), *(process.memory_maps() if hasattr(process, "memory_maps") else [])]
    assert kept.value and not [entry.path for entry in in_use if path.name in entry.path]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_the_first_chat_or_schema_call():
    pytest.importorskip("llguidance")
    code = """
        import os, signal, sys, threading, time
        from ternary import LLM
        llm, importing = LLM(DEMO), threading.Event()

        class SlowImports:
            def find_spec(self, name, *_):
                if name in ("jinja2.environment", "llguidance._lib"):
                    importing.set()
                    time.sleep(0.2)

        sys.meta_path.insert(0, SlowImports())
        chat = lambda: llm.chat([{"role": "user", "content": "Hi"}], max_tokens=1)
        for call in (chat, lambda: llm.generate("x", json_schema={"const": 1})):
            importing.clear()
            threading.Thread(target=call).start()
            assert importing.wait(60)
            if not os.fork():
                signal.alarm(30)
                print(len(call().tokens), flush=True)
                os._exit(0)
            os.wait()
        """
    assert run_host(code).stdout.split() == ["1", "1"]


def test_it_is_silent_and_leaves_the_hosts_settings_alone(tmp_path):
    result = run_host(
        """
        import os, signal, numba
        def state():
            settings = {name: repr(value) for name, value in vars(numba.config).items() if name.isupper()}
            return dict(os.environ), [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)], settings
        double = numba.njit(lambda x: 2 * x)
        assert double(2) == 4
        before = state()
        from ternary import LLM
        llm = LLM(DEMO, n_threads=18)
        assert llm.generate("Water is " * 200, max_tokens=5, ignore_eos=True).tokens
        assert state() == before and double(2.5) == 5
        unfinished = llm.stream("Water is", ignore_eos=True, on_loop="off")  # nor may this trouble the exit
        """,
        TERNARY_CACHE_DIR=str(tmp_path),
        NUMBA_CPU_NAME="generic",
        NUMBA_BOUNDSCHECK="1",
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_it_compiles_in_a_host_that_has_turned_numba_off(tmp_path):
    code = "from ternary import LLM; print(len(LLM(DEMO).logits([1] * 40)))"
    assert run_host(code, TERNARY_CACHE_DIR=str(tmp_path), NUMBA_DISABLE_JIT="1").stdout.strip() == "40"


def test_python_runs_while_the_model_computes(demo):
    """A native call that held the GIL could never be seen from Python while its program is open."""
    control = demo.loaded.engine().pool._control
    with ThreadPoolExecutor(1) as executor:
        work, seen_open = executor.submit(lambda: [demo.logits([5] * 900) for _ in range(3)]), False
        while not work.done() and not seen_open:
            seen_open = control.run % 2 == 1
            time.sleep(0)
    assert seen_open


def test_threads_and_models_do_not_disturb_each_other(demo):
    other = LLM(TINY_BITNET)
    jobs = [(llm, f"Topic {n} is") for n in range(12) for llm in (demo, other)]

    def job(pair):
        llm, prompt = pair
        return write(llm, prompt), llm.score(prompt, [" here"]), llm.embed(prompt).tobytes()

    with ThreadPoolExecutor(12) as executor:
        assert list(executor.map(job, jobs)) == list(map(job, jobs))


def test_an_abandoned_stream_frees_its_slot():
    with LLM(DEMO, n_ctx=100_000, n_parallel=1) as llm:
        expected = write(llm)
        next(llm.stream("Water", **ENDLESS))
        assert write(llm) == expected


def test_an_unread_stream_waits_without_its_slot_and_resumes_unchanged():
    with LLM(DEMO, n_ctx=100_000, n_parallel=1) as llm:
        endless, paused = (llm.stream("Water", seed=1, max_tokens=most, **ENDLESS) for most in (None, 100))
        next(endless)
        assert write(llm, "A city")  # it could not run if either stream kept the slot
        assert len(endless._generation.history) < 50
        assert "".join(paused) == llm.generate("Water", seed=1, max_tokens=100, **ENDLESS).text


def test_keyboard_interrupts_leave_the_model_usable():
    result = run_host(
        """
        import _thread, signal, threading
        from ternary import LLM
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        llm = LLM(DEMO, n_ctx=100_000, n_parallel=1)
        expected = llm.generate("Water", max_tokens=20, seed=1).tokens
        for call in (lambda: llm.generate("Water", ignore_eos=True, on_loop="off"), lambda: llm.embed([[7] * 100_000])):
            try:
                threading.Timer(0.2, _thread.interrupt_main).start()
                call()
            except KeyboardInterrupt:
                print(llm.generate("Water", max_tokens=20, seed=1).tokens == expected)
        """
    )
    assert result.stdout.split() == ["True", "True"], result.stderr


def test_models_in_reference_cycles_may_be_collected_on_any_thread():
    code = """
        import gc
        from ternary import LLM
        gc.set_threshold(20, 1, 1)
        for _ in range(10):
            llm = LLM(DEMO)
            llm.cycle = llm
            print(len(llm.generate("Water", max_tokens=1, ignore_eos=True).tokens))
        """
    assert run_host(code).stdout.split() == ["1"] * 10


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_a_kernel_compiles(tmp_path):
    code = """
        import os, signal, time
        from ternary import LLM
        llm = LLM(DEMO)
        stream = llm.stream([7] * 60)
        time.sleep(0.05)
        if not os.fork():
            signal.alarm(120)
            print(len(llm.logits([7] * 60)), flush=True)
            os._exit(0)
        os.wait()
        """
    assert run_host(code, TERNARY_CACHE_DIR=str(tmp_path)).stdout.split() == ["60"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_use_after_a_fork_in_the_middle_of_generation(demo):
    expected, context = write(demo), multiprocessing.get_context("fork")
    results, running = context.Queue(), demo.stream("A city", seed=1, max_tokens=500, **ENDLESS)
    next(running)
    child = context.Process(target=lambda: (results.put(write(demo)), demo.close()))
    child.start()
    assert results.get(timeout=120) == expected
    child.join()
    assert child.exitcode == 0
    assert running.wait().tokens == demo.generate("A city", seed=1, max_tokens=500, **ENDLESS).tokens


def test_it_pickles_as_its_path_and_options():
    llm = LLM(DEMO, n_threads=1, n_ctx=77)
    assert len(pickle.dumps(llm)) < 1000
    assert repr(pickle.loads(pickle.dumps(llm))) == repr(llm)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(write, (llm,)) == write(llm)


def test_idle_threads_are_asleep(demo):
    write(demo)
    time.sleep(0.3)
    ours = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("ternary")}

    def cpu_seconds():
        return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ours)

    before = cpu_seconds()
    time.sleep(0.3)
    assert ours and cpu_seconds() == before


@pytest.mark.parametrize(
    ("setup", "action", "times"),
    [
        ("llm = LLM(DEMO)", "llm.generate(f'Topic {n} is', max_tokens=8)", 1000),
        ("", "llm = LLM(DEMO); llm.generate('Water', max_tokens=4); llm.close()", 50),
    ],
    ids=["generations", "loads"],
)
def test_memory_stays_flat(setup, action, times):
    result = run_host(
        f"""
        import psutil
        from ternary import LLM
        {setup}
        for n in range(100 + {times}):
            if n == 100:  # once the allocator has settled
                before = psutil.Process().memory_info().rss
            {action}
        print(psutil.Process().memory_info().rss - before)
        """
    )
    assert int(result.stdout) < 16 << 20, result.stderr


def test_the_packages_ship_their_types():
    assert all((resources.files(package) / "py.typed").is_file() for package in ("ternary", "ggufio"))
