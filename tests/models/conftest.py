import pytest

import fp4kit
from support.models import packed_model


@pytest.fixture
def saved(tmp_path):
    """The folder of a tiny NVFP4 Llama."""
    fp4kit.save(packed_model(), tmp_path / "saved")
    return tmp_path / "saved"
