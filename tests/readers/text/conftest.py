import pytest

from text_tables import read_table


@pytest.fixture
def save(tmp_path):
    """Writes a file for each content."""

    def save_contents(*contents):
        paths = [tmp_path / f"data{number or ''}.csv" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return paths

    return save_contents


@pytest.fixture
def read(save):
    """The table whose shards have these contents."""
    return lambda *contents, **options: read_table(save(*contents), **options)
