from functools import partial

import pytest

pytest.importorskip("torch")


@pytest.fixture
def engine_of(monkeypatch):
    from tests.engines.vllm.export.stand_in import LLM

    return partial(LLM, monkeypatch)


@pytest.fixture
def llm(engine_of):
    return engine_of("vllm-0.30-collision")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "snapshot"
