import pytest

from perdure.memory.knowledge.store import KnowledgeStore


@pytest.fixture
async def knowledge_store(open_store):
    return KnowledgeStore((await open_store()).partitions)


@pytest.fixture
def write_document(tmp_path):
    """Return a function that writes `content` to `docs/<name>` and returns the `docs` directory."""

    def write_document(name, content):
        file = tmp_path / "docs" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "docs"

    return write_document
