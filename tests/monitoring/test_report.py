"""Where a report goes, and what it reads of a very long run."""

import shutil

from clanker.run_folder.metrics import encode_event, of_kind, parse_metrics
from tests.support.commands import clanker


def test_a_long_runs_steps_are_thinned_as_they_are_read():
    def lines():
        for step in range(1, 60_001):
            yield encode_event({"event": "step", "step": step, "stage": 1 + (step > 33_333)})
            if step % 7001 == 0:
                yield encode_event({"event": "validation", "step": step})

    events = parse_metrics(lines(), thin=True)
    steps = [event["step"] for event in of_kind(events, "step")]
    assert 10_000 < len(steps) < 30_000 and steps == sorted(set(steps))
    validated = [event["step"] for event in of_kind(events, "validation")]
    assert validated == list(range(7001, 60_000, 7001))
    assert {1, 33_333, 33_334, *validated, *range(59_001, 60_001)} <= set(steps)


def test_several_runs_get_a_page_of_their_own_and_a_sweeps_is_found(twin, tmp_path):
    root = tmp_path / "checkpoints"
    for name in ("try-a", "try-b"):
        shutil.copytree(twin, root / name)
    clanker("report", "try-a", cwd=tmp_path).ok()
    own = (root / "try-a/report.html").read_text()
    assert (
        "checkpoints/try-a+try-b.html" in clanker("report", "try-a", "try-b", cwd=tmp_path).ok().out
    )
    assert (root / "try-a/report.html").read_text() == own
    (root / "try.html").write_text("The sweep's own.")
    assert "checkpoints/try.html" in clanker("report", "try", cwd=tmp_path).ok().out
    clanker("report", "try", "--out", "mine.html", cwd=tmp_path).ok()
    assert (tmp_path / "mine.html").read_text().count("Sessions of") == 2
