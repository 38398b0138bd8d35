"""Finding the real programs that tests run against."""

import os
import shutil
from pathlib import Path

import pytest

PARTS = Path(__file__).parents[2] / ".parts"


def program(name, how_to_install):
    """Its path, from .parts/bin or PATH. The test skips if there is none."""
    found = shutil.which(name, path=PARTS / "bin") or shutil.which(name)
    return found or pytest.skip(f"needs {name}: {how_to_install}")


def model_folder():
    """Holds model.gguf for llama.cpp, and the same model in model/ for vLLM."""
    folder = Path(os.environ.get("TAILGATE_TEST_MODEL_DIR", PARTS / "testmodel")).resolve()
    if not (folder / "model.gguf").exists():
        pytest.skip("needs the test model: scripts/install-part.sh testmodel")
    return folder
