"""What a release wrote and offered, as its own record.py left it in a folder under 1/."""

import dataclasses
import json

import pytest

from clanker.run_folder.metrics import read_metrics
from tests.support.commands import ROOT
from tests.support.runs import logged, status

NAMES = ("0.1.0", "f3131dd")


class Release:
    def __init__(self, name):
        self.path = ROOT / "tests/formats/1" / name
        self.recorded = json.loads((self.path / "recorded.json").read_text())

    def assert_ends_like_its_twin(self, run, name):
        ours, twin = dataclasses.asdict(status(run)), self.recorded["twins"][name]
        assert ours["state"] == "finished"
        assert {key: ours[key] for key in twin} == pytest.approx(twin, rel=1e-3)
        assert [step for step, _ in logged(run)] == list(range(1, twin["step"] + 1))

    def assert_metrics_keep_their_fields(self, run):
        for event in read_metrics(run / "metrics.jsonl"):
            if event["step"] == status(run).step or event["event"] == "session":
                assert event.keys() >= set(self.recorded["metrics_fields"][event["event"]])
