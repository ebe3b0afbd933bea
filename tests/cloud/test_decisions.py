import copy
import json
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from clanker.cloud import chains, compile_cache, container
from clanker.cloud.calls import CloudUnavailableError
from clanker.cloud.ledger import Account
from clanker.cloud.request import ModalRequest
from clanker.cloud.services import CloudServices
from clanker.cloud.stopping import stop_session
from clanker.cloud.store import Lease
from clanker.console.suggestions import ON_MODAL_VARIABLE, run_command
from clanker.data.folder import DataFolder
from clanker.devices.gpu_specs import card_named
from clanker.errors import UsageError
from clanker.planning.modal_hardware import Hardware
from clanker.run_control.options import SessionOptions
from clanker.run_control.spending import affordable_deadline
from clanker.serialization.tables import from_table
from tests.support.commands import QUICK, clanker, wait_for
from tests.support.runs import last_step, status


class MemoryStore:
    def __init__(self):
        self.entries, self.lock, self.down = {}, threading.Lock(), False

    def get(self, key):
        return copy.deepcopy(self.entries.get(key))

    def put(self, key, value, *, skip_if_exists=False):
        if self.down:
            raise CloudUnavailableError("Modal does not answer.")
        with self.lock:
            new = key not in self.entries
            if new or not skip_if_exists:
                self.entries[key] = copy.deepcopy(value)
            return new

    def items(self):
        return self.entries.items()


@pytest.fixture
def started():
    return []


@pytest.fixture
def services(tmp_path, started):
    volume = SimpleNamespace(commit=lambda: None, reload=lambda: None)

    def spawn(function, task, **_):
        started.append(from_table(ModalRequest, task, "request"))
        return f"call-{len(started)}"

    calls = SimpleNamespace(spawn=spawn, result=lambda *_: {"code": 0})
    return CloudServices(
        tmp_path, volume, volume, MemoryStore(), MemoryStore(), calls, lease_seconds=3
    )


def test_of_many_at_once_one_takes_a_lease():
    for _ in range(20):
        store = MemoryStore()
        leases = [Lease(store, "run", str(number)) for number in range(8)]
        assert sum(ThreadPoolExecutor(8).map(Lease.try_take, leases)) == 1


def test_a_dead_holders_lease_is_taken_over_and_it_cannot_come_back():
    store, now = MemoryStore(), [0.0]
    first, second = (Lease(store, "run", holder, 60, lambda: now[0]) for holder in "ab")
    assert first.try_take()
    now[0] = 59
    assert not second.try_take()
    now[0] = 61
    assert second.try_take()
    first._beat()
    first.release()
    assert first.share_lapsed > 1
    assert not first.try_take()


@pytest.mark.slow
def test_a_trainer_that_cannot_renew_its_lease_stops_before_it_lapses(services, corpus):
    arguments = (*QUICK, f"--source={corpus}", "--vocab-size=300", "--steps=1000000")
    services = replace(services, lease_seconds=6)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(container.train, services, ModalRequest(arguments, 1, "mine"))
        wait_for(lambda: last_step(services.folder("mine").path) or result.done())
        services.store.down = True
        wait_for(lambda: not services.writer_lease("mine").is_held())
        assert status(services.folder("mine").path).state == "paused"
        assert result.result()["code"] == container.KILLED


def test_a_gpu_does_not_wait_long_for_a_live_trainer(services):
    services = replace(services, lease_seconds=0.1)
    services.store.put("writer/mine/1", {"holder": "another", "beat": float("inf")})
    with pytest.raises(UsageError, match="Another container"):
        container.train(services, ModalRequest(("--size=tiny",), 12, "mine"))
    assert services.ledger("mine").account().spent > 0


def test_a_call_restarted_past_its_deadline_trains_nothing(services):
    request = ModalRequest(("--size=tiny",), 12, "mine")
    services.store.put(f"deadline/{request.id}", 1.0)
    assert container.train(services, request) == {"code": 0}
    assert not services.folder("mine").path.exists()


@pytest.mark.parametrize(
    ("spent", "limit", "seconds"),
    [(0, 10, 7200), (8.5, 10, 1680), (9.5, 10, 480), (9.9, 10, 0), (11, 10, 0)],
)
def test_modal_and_a_rented_box_cut_a_session_alike_to_what_the_limit_leaves(
    services, spent, limit, seconds
):
    ledger, folder = services.ledger("mine"), services.folder("mine")
    ledger.write("bill.json", {"dollars": spent})
    ledger.set_limit(limit)
    folder.path.mkdir()
    cost = {"event": "cost", "step": 0, "started": 0, "time": 3600, "dollars_per_hour": spent}
    (folder.path / "costs.jsonl").write_text(json.dumps(cost))
    on_a_box = (folder, limit, SessionOptions(dollars_per_hour=3), 5000, 5000 + 7200)
    assert ledger.account().can_afford(3, 7200) == bool(seconds)
    if seconds:
        assert ledger.account().box_seconds(3, 7200) == pytest.approx(seconds)
        assert affordable_deadline(*on_a_box) == pytest.approx(5000 + seconds)
    else:
        with pytest.raises(UsageError, match="spending limit is reached"):
            affordable_deadline(*on_a_box)
    assert Account(spent).box_seconds(3, 7200) == 7200


def test_a_limit_of_a_few_minutes_is_spent_on_a_rented_box_and_starts_no_gpu_on_modal(services):
    on_a_box = (services.folder("mine"), 0.4, SessionOptions(dollars_per_hour=3), 0, 7200)
    assert affordable_deadline(*on_a_box) == pytest.approx(480 * 0.8)
    assert not Account(0, 0.4).can_afford(3, 7200)


def end_session(services, request):
    lease = services.session_lease(request.run, request.id)
    assert lease.try_take()
    lease.release()


def test_a_cron_expression_starts_one_session_at_its_time_in_its_zone(services, started):
    chains.enrol(services, chains.Chain(ModalRequest((), 8, "mine"), "0 22 * * *", "Asia/Yerevan"))
    counts = []
    for day, hour, minute in [(1, 17, 58), (1, 18, 3), (1, 18, 8), (1, 22, 3), (2, 18, 1)]:
        before = len(started)
        chains.tick(services, datetime(2026, 6, day, hour, minute, tzinfo=UTC))
        counts.append(len(started))
        if len(started) > before:
            end_session(services, started[-1])
    assert counts == [0, 1, 1, 1, 2]


def test_a_chain_pauses_resumes_and_gives_up(services, started):
    now = datetime.now(UTC)
    chains.enrol(services, chains.Chain(ModalRequest((), 8, "mine")))
    chains.pause(services, "mine")
    chains.tick(services, now)
    assert (started, chains.state_of(services, "mine", chains.read_chain(services, "mine"))) == (
        [],
        "paused",
    )
    chains.enrol(services, chains.resumed(chains.read_chain(services, "mine"), None, None))
    for count in (1, 2, 3):
        list(ThreadPoolExecutor(4).map(lambda _: chains.tick(services, now), range(4)))
        assert len(started) == count
        end_session(services, started[-1])
    chains.tick(services, now)
    assert "no progress" in chains.read_chain(services, "mine").ended
    chains.enrol(services, chains.resumed(chains.read_chain(services, "mine"), 50, None))
    chains.tick(services, now)
    assert (len(started), services.ledger("mine").account().limit) == (4, 50)


def test_a_chain_ends_at_its_last_step(services, started, corpus):
    flags = (*QUICK, f"--source={corpus}", "--vocab-size=300", "--steps=9", "--stop-at-step=2")
    chains.enrol(services, chains.Chain(ModalRequest(flags, 8, "mine")))
    chains.tick(services, datetime.now(UTC))
    roots = ["--runs-root", services.runs_root, "--data-root", services.data_root]
    clanker("launch", *flags, *roots, "--run", "mine").ok()
    end_session(services, started[-1])
    chains.tick(services, datetime.now(UTC))
    assert len(started) == 1
    assert "--stop-at-step 2" in chains.read_chain(services, "mine").ended


def test_stop_lets_a_trainer_save_although_the_laptops_clock_is_ahead(services):
    cancelled, saved = [], threading.Event()
    services.calls.result = lambda *_: {"code": 0} if saved.is_set() or cancelled else None
    services.calls.cancel = cancelled.append
    services.note_call("mine", "worker", "call-1", "request")
    lease = replace(services.writer_lease("mine", "trainer"), clock=lambda: time.time() - 3600)
    assert lease.try_take()
    with lease.kept():
        threading.Timer(8 * lease.beat_seconds, saved.set).start()
        assert stop_session(services, "mine", 60) == "mine has stopped."
    assert not cancelled


@pytest.mark.parametrize(
    ("asked", "name", "dollars"),
    [("b300", "B300", 7.57), ("RTX-PRO-6000", "RTX-PRO-6000", 3.50), ("b200+:2", "B200+:2", 13.13)],
)
def test_modals_names_for_gpus_are_priced_and_passed_on(asked, name, dollars):
    hardware = Hardware.with_gpu(asked)
    assert (hardware.gpu, round(hardware.dollars_per_hour, 2)) == (name, dollars)
    assert card_named("NVIDIA RTX PRO 6000 Blackwell Server Edition").memory_gb == 96


def test_egress_past_the_free_tebibyte_is_part_of_the_cost(services):
    ledger = services.ledger("mine")
    ledger.write("older.json", {"seconds": 3600, "dollars": 3.0})
    ledger.write("first.json", {"dollars": 1.0, "egress_bytes": 1000 * 2**30})
    assert ledger.account().spent == 4
    ledger.write("second.json", {"dollars": 1.0, "egress_bytes": 124 * 2**30})
    assert ledger.account().spent == pytest.approx(5 + 100 * 0.04)


@pytest.mark.slow
def test_a_session_whose_uploads_would_pass_the_limit_saves_and_stops(
    services, corpus, hub, monkeypatch
):
    for name, value in hub.env().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("clanker.cloud.ledger.EGRESS_DOLLARS_PER_GIB", 2**30 / 1e6)  # $1 a MB
    services = replace(services, lease_seconds=12)
    services.ledger("mine").write("earlier.json", {"egress_bytes": 2**40})
    services.ledger("mine").set_limit(3)
    mirror = ("--hf-repo=you/name", "--mirror-minutes=0.02", "--ckpt-every=20")
    arguments = (*QUICK, f"--source={corpus}", "--vocab-size=300", "--steps=1000000", *mirror)
    assert container.train(services, ModalRequest(arguments, 0.05, "mine")) == {"code": 0}
    assert "Stopped by a signal" in (services.folder("mine").path / "train.log").read_text()
    assert 1.5 < services.ledger("mine").account().spent < 3


def test_the_compile_cache_keeps_what_was_used_last_within_its_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "_MOST_FILES", 25)
    for name, files, days in [("new", 10, 0), ("large", 20, 1), ("older", 10, 2), ("stale", 1, 31)]:
        (folder := tmp_path / ".cache" / name / "inductor").mkdir(parents=True)
        for number in range(files):
            (folder / str(number)).touch()
        os.utime(folder.parent, (0, (datetime.now() - timedelta(days=days)).timestamp()))
    compile_cache.prune_compile_cache(tmp_path)
    assert {path.name for path in (tmp_path / ".cache").iterdir()} == {"new", "older"}


@pytest.mark.parametrize(
    ("cron", "hours_left", "days", "done"),
    [
        (None, 200, 30, True),
        (None, 200, 10, False),
        ("0 22 * * *", 200, 30, False),
        ("0 22 * * *", 100, 30, True),
        (None, math.inf, 30, False),
    ],
)
def test_a_chains_end_allows_for_its_schedule(cron, hours_left, days, done):
    chain, now = chains.Chain(ModalRequest((), 8, "mine"), cron), datetime(2026, 6, 1, tzinfo=UTC)
    assert chain.ends_before(now + timedelta(days=days), now, hours_left) == done


@pytest.mark.parametrize(
    ("verb", "shown"),
    [
        ("push", "M push --run a.b"),
        ("chat", "M download --run a.b --whole && clanker chat checkpoints/a.b"),
    ],
)
def test_a_containers_advice_can_be_typed_on_the_laptop(verb, shown, monkeypatch):
    folder = Path("/my runs/a.b")
    assert run_command(verb, folder) == f"clanker {verb} '/my runs/a.b'"
    monkeypatch.setenv(ON_MODAL_VARIABLE, "1")
    assert run_command(verb, folder) == shown.replace("M ", "modal run modal_app.py ")
    with pytest.raises(UsageError, match=r"`modal run modal_app\.py prep`"):
        DataFolder.open(folder)


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("in /vol/checkpoints/a.b/step-00000020.", "in app-checkpoints:/a.b/step-00000020."),
        ("on /vol/data/x, not /home/vol/data", "on app-data:/x, not /home/vol/data"),
    ],
)
def test_a_containers_paths_are_shown_by_their_volumes(services, printed, shown):
    assert replace(services, root=Path("/vol"), app_name="app").with_volume_names(printed) == shown


def test_a_limit_that_was_set_on_a_rented_box_can_be_raised_on_modal(
    services, corpus, forked_children
):
    flags = (*QUICK, f"--source={corpus}", "--vocab-size=300", "--steps=2")
    roots = ["--runs-root", services.runs_root, "--data-root", services.data_root]
    on_a_box = ["--run", "mine", "--max-dollars", 5, "--dollars-per-hour", 1, "--stop-at-step", 1]
    clanker("launch", *flags, *roots, *on_a_box).ok()
    services.ledger("mine").set_limit(50)
    services = replace(services, lease_seconds=60)
    assert container.train(services, ModalRequest(flags, 1, "mine")) == {"code": 0}
    assert services.folder("mine").record().max_dollars == 50
