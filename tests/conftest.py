import os
from pathlib import Path

import pytest
from hypothesis import settings

from ternary.kernels import isa as isas

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
DEMO = ROOT / "models" / "tiny-b158-i2_s.gguf"
TINY_BITNET = DATA / "tiny-bitnet-i2_s.gguf"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="also test the x86 paths that this CPU lacks")


def pytest_configure(config):
    if config.getoption("emulate"):
        import emulation

        emulation.install()


@pytest.fixture(scope="session")
def shared():
    """The folder of reference files that are kept outside the repository."""
    folder = ROOT.parent / "shared"
    if not (folder / "models").is_dir():
        pytest.skip("needs the reference files in ../shared")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """Keeps compiled kernels between test runs, but out of the user's own cache."""
    store = getattr(request.config, "cache", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERNARY_CACHE_DIR", str(store.mkdir("ternary") if store else tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def demo():
    from ternary import LLM

    with LLM(DEMO) as llm:
        yield llm


def looping_prompt(llm):
    """Where greedy text goes depends on the last digits of the logits, and so on the instruction set."""
    prompts = "The city", "Once upon a time", "The sea", "Music is", "My friend", "In the morning", "The best thing"
    results = ((each, llm.generate(each, temperature=0, ignore_eos=True, max_tokens=600)) for each in prompts)
    return next(prompt for prompt, result in results if result.finish_reason == "loop")


def pytest_generate_tests(metafunc):
    if "each_isa" in metafunc.fixturenames:
        metafunc.parametrize(
            "each_isa", isas.available(), indirect=True, ids=lambda isa: f"{isa.name}-{len(isa.features)}"
        )


@pytest.fixture
def each_isa(request, monkeypatch):
    """As if a better variant of the same name were not there."""
    usable = [isa for isa in isas.available() if isa.name != request.param.name or isa == request.param]
    monkeypatch.setattr(isas, "available", lambda: usable)
    monkeypatch.setenv("TERNARY_ISA", request.param.name)
    return request.param.name


@pytest.fixture
def many_cpus(monkeypatch):
    """Lets a model have more real threads than this computer has CPUs."""
    monkeypatch.setattr("ternary.system.cpus.usable_cpus", lambda: 64)


@pytest.fixture
def screen_small_heads(monkeypatch):
    monkeypatch.setattr("ternary.model.weights.loading.SCREEN_FROM_BYTES", 0)
    monkeypatch.setattr("ternary.model.weights.loading.SCREEN_FROM_TILES", 0)


@pytest.fixture(scope="session")
def downloads():
    """Allows a test to fetch SmolLM2-135M-Instruct from Hugging Face."""
    if not os.environ.get("TERNARY_TEST_DOWNLOADS"):
        pytest.skip("downloads a model; set TERNARY_TEST_DOWNLOADS=1")
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
