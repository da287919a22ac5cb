import pytest

from convert_large.stages.loader.checkpoint import graphs
from convert_large.stages.loader.checkpoint.builder import build
from tests.checkpoints import tiny


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """Start with no graph in the cache, and spare each build its imports."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folders = []
    monkeypatch.setattr(graphs, "run_builder", lambda f: folders.append(f) or build.answer(f))
    return folders


@pytest.fixture
def llama(tmp_path):
    tiny.save("llama", tmp_path / "llama")
    (tmp_path / "llama/tokenizer.json").write_text("{}")
    return tmp_path / "llama"


def pytest_collection_modifyitems(items):
    for item in (item for item in items if "checkpoints" in item.path.parts):
        item.add_marker(pytest.mark.filterwarnings("default"))  # The libraries' own.
