import re
import shutil

import pytest

from tests.support.commands import STEP, before_call, clanker

COUNT = before_call(
    STEP,
    "import torch._dynamo; counts = torch._dynamo.utils.counters['inductor']\n"
    "print('cache', counts['fxgraph_cache_hit'], counts['fxgraph_cache_miss'], flush=True)",
)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a compiler on a CPU")
def test_a_second_session_compiles_nothing_again(train, run):
    counts = []
    for stop in (1, 2):
        flags = ["--compile", "on", "--recipe", "plain", "--stop-at-step", stop]
        result = clanker(*train, *flags, hook=COUNT).ok()
        assert "uncompiled" not in result.err
        counts.append(tuple(map(int, re.search(r"cache (\d+) (\d+)", result.out).groups())))
    (_, compiled), second = counts
    assert compiled > 0 and second == (compiled, 0)
    assert any((run.parent / ".cache/inductor").iterdir())
