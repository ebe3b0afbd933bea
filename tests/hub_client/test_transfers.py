"""The real client against the loopback Hub: expired tokens, rate limits, stalls and quotas."""

import random
import time
from contextlib import closing
from pathlib import Path

import pytest

from clanker.errors import UsageError
from clanker.hub_client import client, process
from clanker.hub_client.downloads import DOWNLOADS_VARIABLE, download_dataset_file, download_model
from clanker.hub_client.egress import EGRESS_VARIABLE, uploaded_bytes
from clanker.hub_client.failures import HubUnavailableError
from clanker.hub_mirror import writing
from clanker.hub_mirror.connection import Connection
from clanker.hub_mirror.layout import Listing
from tests.support.hub import EXPIRED_TOKEN

REPO = "you/name"
WEIGHTS = "model.safetensors"


@pytest.fixture
def use_hub(hub, forked_children, monkeypatch):
    """Transfers run in children, which read their settings from the environment."""

    def use(**settings):
        for name, value in hub.env(**settings).items():
            monkeypatch.setenv(name, value)

    monkeypatch.setattr("clanker.hub_client.retries._is_told_to_stay_offline", lambda: False)
    client.announce_refused_token.cache_clear()
    use()
    return use


@pytest.fixture
def connection(use_hub):
    with closing(Connection(REPO)) as opened:
        yield opened


def fetched(**options):
    return Path(download_model(REPO, ["*.safetensors"], **options), WEIGHTS).read_bytes()


def test_a_public_model_is_read_without_an_expired_token_and_that_is_said(hub, use_hub, caplog):
    hub.add_repo(REPO, {WEIGHTS: b"weights"})
    use_hub(token=EXPIRED_TOKEN)
    assert fetched() == b"weights"
    assert caplog.text.count("it has expired") == 1


def test_a_mirror_says_that_its_token_has_expired(use_hub, connection):
    use_hub(token=EXPIRED_TOKEN)
    with pytest.raises(UsageError, match=r"401.*has expired.*hf auth login"):
        writing.probe(connection, "repo")


def test_a_revision_stays_the_same_model_and_a_wrong_name_is_refused(hub, use_hub):
    repo = hub.add_repo(REPO, {WEIGHTS: b"first"})
    pinned = Path(download_model(REPO, ["*.safetensors"])).name
    repo.commit("retrain", {WEIGHTS: b"second"})
    asked_before = len(hub.requests)
    assert fetched(revision=pinned) == b"first"
    assert len(hub.requests) == asked_before  # so it needs no network
    for name in ("you/other", "no such name"):
        with pytest.raises(UsageError, match="Check the name"):
            download_model(name, ["*"])


def test_a_rate_limit_longer_than_every_timeout_is_waited_out(hub, use_hub, connection, caplog):
    connection.call("repo", "create")
    use_hub(timeout=1)
    hub.limited_until, asked_before = time.time() + 3.5, len(hub.requests)
    assert connection.call("repo", "titles") == ["initial commit"]
    assert len(hub.requests) - asked_before == 2
    assert "rate limit is reached" in caplog.text


def test_a_rate_limit_that_outlasts_the_box_is_not_waited_for(hub, use_hub):
    hub.add_repo(REPO, {WEIGHTS: b"weights"})
    hub.limited_until = time.time() + 290
    with pytest.raises(HubUnavailableError, match="rate limit lasts another 5 min"):
        fetched(deadline=time.time() + 200)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("kind", ["models", "datasets"])
def test_a_xet_download_that_hangs_is_given_up_and_tried_again(
    hub, use_hub, monkeypatch, tmp_path, caplog, kind
):
    repo = hub.add_repo(REPO, {WEIGHTS: b"weights"}, kind)
    repo.xet = True
    use_hub(timeout=1.5)
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")

    def mend_once_stalled(*_):
        repo.xet = all(route != "stalled_xet" for _, route, _ in hub.requests)

    hub.fault = mend_once_stalled
    if kind == "models":
        assert fetched() == b"weights"
    else:
        path = download_dataset_file(REPO, WEIGHTS, repo.at()[0], tmp_path, len(b"weights"))
        assert path.read_bytes() == b"weights"
    assert not repo.xet
    assert "did not answer in time" in caplog.text


@pytest.mark.slow
def test_a_slow_download_is_not_given_up_while_it_moves(hub, use_hub, caplog):
    hub.add_repo(REPO, {WEIGHTS: (content := bytes(100 * 10**6))})
    use_hub(timeout=3)
    hub.seconds_per_megabyte = 0.08  # 8 s in all, and it may be silent for 6
    assert fetched() == content
    assert "Trying again" not in caplog.text


@pytest.mark.parametrize("store", ["repo", "bucket"])
def test_transfers_report_progress_count_as_egress_and_use_the_local_disk(
    connection, monkeypatch, tmp_path, store
):
    """Were a release of the client to stop reporting, long transfers would be taken for hung."""
    monkeypatch.setenv(EGRESS_VARIABLE, str(tmp_path / "egress"))
    monkeypatch.setenv(DOWNLOADS_VARIABLE, str(tmp_path / "local"))
    heard, relay = [], process._relay

    class Overheard:
        def __init__(self, lines):
            self.put = lambda line: (heard.append(line), lines.put(line))

    monkeypatch.setattr(process, "_relay", lambda stream, lines: relay(stream, Overheard(lines)))
    content = random.Random(0).randbytes(3 * 10**6)
    connection.call(store, "create")
    writing.commit(Listing(connection, store, {}), {WEIGHTS: content}, [], "add")
    assert "progress" in "".join(heard)
    assert uploaded_bytes(tmp_path / "egress") == len(content)
    heard.clear()
    time.sleep(0.1)
    assert Listing.of(connection, store).read(WEIGHTS) == content
    assert "progress" in "".join(heard)
    assert (tmp_path / "local").exists()


@pytest.mark.parametrize(("status", "route"), [(400, "commit"), (400, "lfs_batch"), (403, "put")])
def test_a_full_quota_is_named_whatever_its_status(hub, connection, status, route):
    connection.call("repo", "create")
    full = (status, "Private repository storage limit reached, please upgrade your plan")
    hub.fault = lambda asked, _: full if asked == route else None
    with pytest.raises(UsageError, match=r"quota for you/name is full.*--hf-store bucket"):
        writing.commit(Listing.of(connection, "repo"), {WEIGHTS: b"weights"}, [], "add")


def test_many_files_go_in_commits_of_a_hundred_with_the_manifest_last(hub, connection):
    connection.call("repo", "create")
    files = {f"data/{number}.txt": b"%d" % number for number in range(230)}
    files["data/manifest.json"] = b"{}"
    writing.commit(Listing.of(connection, "repo"), files, [], "add")
    assert files.items() <= hub.files(REPO).items()
    writing.commit(Listing.of(connection, "repo"), {}, list(files), "remove")
    states = [held for *_, held in hub.repos["models", REPO].commits[1:]]
    assert [len(held) - 1 for held in states] == [100, 200, 231, 131, 31, 0]
    assert [len(held) - 1 for held in states if "data/manifest.json" in held] == [231]
