"""An export in the last `transformers` 4, which many people still run."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.commands import clanker
from tests.support.models import FAMILIES, make_parent, train_from

IDS = list(range(40, 100))
_PROGRAM = f"""
import sys, numpy, torch, transformers
assert transformers.__version__.startswith("4.57")
for folder in sys.argv[1:]:
    transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    numpy.save(folder + ".npy", model(torch.tensor([{IDS}])).logits[0].detach().numpy())
"""


@pytest.mark.network
def test_transformers_4_57_gets_the_parents_logits_from_an_export(data, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path / "older"]
    subprocess.run([*install, "transformers==4.57.6"], check=True)
    expected = {}
    for family, (kind, settings) in FAMILIES.items():
        parent, run, out = (tmp_path / family / name for name in ("parent", "run", "out"))
        stock = make_parent(parent, data, kind, **settings)
        expected[out] = stock(torch.tensor([IDS])).logits[0].detach().numpy()
        train_from(parent, "convert", data, run).ok()
        clanker("export", run, "--out", out).ok()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "older")}
    subprocess.run([sys.executable, "-c", _PROGRAM, *expected], check=True, env=environment)
    for out, logits in expected.items():
        np.testing.assert_allclose(np.load(f"{out}.npy"), logits, atol=2e-4, err_msg=str(out))
