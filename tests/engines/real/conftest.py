import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder to start an engine in: model and adapter paths are part of keys and names."""
    from tests.engines.tiny_llama import write_models

    folder = tmp_path_factory.mktemp("models")
    write_models(folder)
    return folder
