import random

import pytest

from benchmarks import text


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """Random texts in the working folder, since BERT's tokenizer would need the network."""
    generator = random.Random(0)
    lengths = [generator.choice([2, 9, 30, 70]) for _ in range(3200)]
    lengths[::40] = [300] * 80
    saved = [text.Text(generator.choices(range(1000, 2000), k=size), size % 4) for size in lengths]
    text.save(saved, tmp_path)
    monkeypatch.chdir(tmp_path)
