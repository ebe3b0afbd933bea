import io
import itertools
import signal
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clanker.data.folder import DataFolder
from clanker.hub_client.downloads import DOWNLOADS_VARIABLE
from tests.support.commands import KILL, before_call, clanker
from tests.support.hub import EXPIRED_TOKEN
from tests.support.runs import documents

NAME = "org/fineweb-edu"
SOURCE = f"hf:{NAME}:sample-10BT"
CARD = b"""---
configs:
- config_name: default
  data_files: [{split: train, path: data/*/*}]
- config_name: sample-10BT
  data_files: [{split: train, path: sample/10BT/*}]
---
"""
SMALL = (
    "import clanker.prep.shard_writer as p, clanker.prep.first_pass as q\n"
    "p.BATCH_CHARS = 2000; p.SHARD_TOKENS = 8000; q._SAMPLE_CHARS = (20_000, 20_000)\n"
)


def parquet(seed):
    sink = io.BytesIO()
    pq.write_table(
        pa.table({"text": documents(300, seed), "url": ["x"] * 300}), sink, row_group_size=20
    )
    return sink.getvalue()


@pytest.fixture
def dataset(hub):
    files = {f"sample/10BT/{number:03d}_00000.parquet": parquet(number) for number in range(6)}
    return hub.add_repo(
        NAME, {"README.md": CARD, "data/CC-1/0.parquet": parquet(9), **files}, "datasets"
    )


@pytest.fixture
def prep(hub, tmp_path):
    def run(source=SOURCE, out="data", hook=""):
        flags = ["--source", source, "--vocab-size", 300, "--scale", 70e-6]
        return clanker(
            "prep", "--out-dir", tmp_path / out, *flags, env=hub.env(timeout=6), hook=SMALL + hook
        )

    return run


@pytest.mark.slow
def test_a_dataset_preps_to_the_same_fingerprint_through_errors_a_kill_and_a_new_commit(
    prep, hub, dataset, tmp_path
):
    prep(out="clean").ok()
    clean, pinned = DataFolder.open(tmp_path / "clean").meta, dataset.at()[0]
    downloaded = {
        path for method, _, path in hub.requests if method == "GET" and path.endswith("parquet")
    }
    assert len(downloaded) == 3 and all(f"{pinned}/sample/" in path for path in downloaded)
    assert clean.pins == {SOURCE: pinned}
    assert not list(tmp_path.rglob("*.parquet"))

    faults = {
        "info": iter([503]),
        "tree": iter([None, 429]),
        "resolve": itertools.cycle([429, None, 503, None, None]),
    }
    hub.fault = lambda route, path: (
        None
        if route == "resolve" and "parquet" not in path
        else next(faults.get(route, iter([])), None)
    )
    hook = before_call("clanker.prep.workspace:Workspace.add_shard", f"if calls == 6: {KILL}")
    assert (result := prep(hook=hook)).code == -signal.SIGKILL, result.err
    assert len(list(tmp_path.rglob("*.parquet"))) <= 2
    dataset.commit(
        "new rows", {f"sample/10BT/{number:03d}_00000.parquet": parquet(20) for number in range(6)}
    )
    prep().ok()
    assert DataFolder.open(tmp_path / "data").meta == clean


def test_missing_gated_and_misnamed_datasets_say_what_to_do(prep, dataset):
    prep("hf:org/nothing").refused("no dataset org/nothing", "Check the name")
    prep("hf:fineweb").refused("hf:org/name")
    prep(f"hf:{NAME}:sample-10bt").refused("sample-10BT")
    dataset.gated = True
    prep().refused("is gated", "Accept its terms")


def test_prep_reads_public_data_through_an_expired_token_and_a_rate_limit(hub, dataset, tmp_path):
    def limit_the_first_listing(route, path):
        if route == "tree" and not hub.limited_until:
            hub.limited_until = time.time() + 2

    hub.fault = limit_the_first_listing
    flags = ["--out-dir", tmp_path / "data", "--source", SOURCE, "--vocab-size", 300]
    env = hub.env(token=EXPIRED_TOKEN, timeout=6) | {DOWNLOADS_VARIABLE: str(tmp_path / "local")}
    result = clanker("prep", *flags, "--scale", 20e-6, env=env, hook=SMALL).ok()
    assert result.err.count("it has expired") == 1
    assert "rate limit is reached" in result.err
    assert (tmp_path / "local").exists()
