import pytest

from rawkernels.model._data.columns import Reading
from rawkernels.model._data.labelled import labelled_examples
from rawkernels.model._data.tables import Table, read_texts


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


@pytest.fixture
def read(saved):
    def read(content, name="data.csv", labelled=True, **reading):
        table = Table(saved(content, name), Reading(**reading))
        return list((labelled_examples if labelled else read_texts)(table))

    return read
