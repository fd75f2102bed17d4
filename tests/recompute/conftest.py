import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("peft")
torch.set_num_threads(1)  # The tensors are tiny, and test workers share the cores.

from tests.recompute.caches import write_model  # noqa: E402
from tests.recompute.engine import Engine, write_adapter  # noqa: E402


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="session")
def adapters(model):
    return {
        name: str(write_adapter(model, model.with_name(name), seed=seed, strength=0.5))
        for seed, name in enumerate("ab")
    }


@pytest.fixture(scope="session")
def engine(model, adapters):
    return Engine(model, torch.float32, adapters)


@pytest.fixture
def with_model(model, adapters):
    """The arguments that give the model and its adapters."""
    return "--model", model, *(f"--adapter-path={name}={path}" for name, path in adapters.items())
