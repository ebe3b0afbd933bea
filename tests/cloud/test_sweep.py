import pytest

from clanker.cloud.ledger import Ledger
from tests.support.commands import SHAPE
from tests.support.runs import status


@pytest.mark.slow
def test_a_sweep_runs_its_pilots_under_one_cap_and_names_the_best(modal, corpus):
    flags = [*SHAPE, "--source", corpus, "--vocab-size", 300, "--steps", 30, "--device", "cpu"]
    said = modal.run("sweep", *flags, "--lr-scale", "0.01,1", "--max-dollars", 5).ok().out
    assert "For the full run, add: --lr-scale 1" in said and "Another seed moved" in said
    root, names = modal.root / "checkpoints", ["tiny-sweep-lr_scale-0.01", "tiny-sweep-lr_scale-1"]
    assert [status(root / name).state for name in names] == ["finished"] * 2
    first, second = (Ledger(root, name).account() for name in names)
    assert first.limit == 5 and second.limit == pytest.approx(5 - first.spent) and first.spent > 0
    capped = modal.run("sweep", *flags, "--lr-scale", "0.01,1,2", "--max-dollars", 0.3)
    capped.refused("The sweep stops", "of $0.30")
    modal.run("sweep", *flags, "--lr-scale", "0.01,1,2").refused("Give --max-dollars again")
    assert not (root / "tiny-sweep-lr_scale-2").exists()
