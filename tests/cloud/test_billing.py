"""A workspace's payment method, spend limit and prices, with Modal's real client and runtime."""

import json
import math
from dataclasses import replace

import pytest

from clanker.devices.gpu_specs import CARDS
from clanker.planning.modal_hardware import Hardware
from tests.support.commands import wait_for
from tests.support.modal_server import rates_at

NO_CARD, AT_LIMIT = "without a payment method", "workspace has reached its spend limit"


def assert_said_once(result, words):
    result.refused(words, "modal.com/settings")
    assert result.err.count(words) == 1
    assert "Trying again" not in result.err


def builds_our_image(modal):
    return any("requirements.txt" in str(image.dockerfile_commands) for image in modal.images)


@pytest.mark.parametrize(
    "verb", [[], ["smoke"], ["sweep", "--lr-scale", "1,2"], ["eval"], ["sample"], ["serve"]]
)
def test_an_account_without_a_card_is_told_before_anything_is_built_or_run(modal, verb):
    modal.has_payment_method = False
    assert_said_once(modal.run(*verb), NO_CARD)
    assert modal.requests.count("FunctionCreate") == 1
    assert not modal.calls and not builds_our_image(modal)


def test_an_account_without_a_card_cannot_start_a_chain(modal, flags):
    modal.has_payment_method = False
    modal.run(verb=("deploy",)).ok()
    assert_said_once(modal.run("chain", *flags), NO_CARD)
    assert not modal.calls
    assert "no chains" in modal.run("chain", "--list").ok().out


def test_a_workspace_past_its_spend_limit_is_told_at_once(modal, flags):
    modal.reach_spend_limit()
    assert_said_once(modal.run(*flags), AT_LIMIT)
    assert modal.requests.count("AppCreate") == 1
    assert not modal.images


@pytest.mark.slow
def test_prep_alone_needs_no_card(modal, flags):
    modal.has_payment_method = False
    modal.run("prep", *flags).ok()


@pytest.mark.slow
@pytest.mark.parametrize("words", [NO_CARD, AT_LIMIT])
def test_a_gpu_that_is_refused_only_after_prep_is_not_asked_for_again(modal, flags, words):
    client = modal.start(*flags)
    wait_for(lambda: modal.named("prepare") or client.poll() is not None)
    modal.has_payment_method, modal.is_past_spend_limit = words != NO_CARD, words == AT_LIMIT
    assert_said_once(modal.finish(client), words)
    assert [(call.name, call.starts) for call in modal.calls.values()] == [
        ("coordinate", 1),
        ("prepare", 1),
    ]
    assert modal.requests.count("FunctionBindParams") == 2


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", "workspace billing cycle spend limit reached"])
def test_a_session_that_the_spend_limit_kills_names_it(modal, flags, words):
    client = modal.start(*flags)
    wait_for(lambda: modal.named("prepare") or client.poll() is not None)
    modal.reach_spend_limit(ending=["coordinate", "prepare"], words=words)
    assert_said_once(modal.finish(client), AT_LIMIT)
    modal.run("list").ok()


@pytest.mark.slow
def test_the_spend_limit_ends_a_chain_until_it_is_resumed(modal, flags, trainer):
    def ended_after_a_tick():
        wait_for(modal.is_idle)
        modal.tick()
        wait_for(modal.is_idle)
        return AT_LIMIT in modal.chain("mine").get("ended", ""), modal.chain("mine")["sessions"]

    def lift_the_limit_and_resume():
        modal.is_past_spend_limit = False
        starts = len(trainer.starts)
        modal.run("chain", "--run", "mine", "--resume").ok()
        wait_for(lambda: len(trainer.starts) > starts, 200)

    trainer.does("pass")
    modal.run(verb=("deploy",)).ok()
    modal.run("chain", *flags).ok()
    wait_for(lambda: modal.named("prepare"))
    modal.reach_spend_limit()  # the coordinator is refused its GPU call
    wait_for(modal.is_idle)
    assert modal.named("coordinate")[0].failed  # so Modal's alerts fire
    resuming = modal.run("chain", "--run", "mine", "--resume")
    assert_said_once(replace(resuming, err=resuming.out), AT_LIMIT)  # without that failure's log
    assert f"ended, since the Modal {AT_LIMIT}" in modal.run("chain", "--list").ok().out
    modal.is_past_spend_limit = False
    assert ended_after_a_tick() == (True, 1)

    lift_the_limit_and_resume()
    modal.reach_spend_limit(ending=["coordinate", "train"], words="spend limit reached")
    modal.is_past_spend_limit = False  # a new billing cycle, in which the schedule runs again
    wait_for(lambda: '"running"' not in modal.run("list", "--json").ok().out)
    assert ended_after_a_tick() == (True, 2)

    lift_the_limit_and_resume()
    modal.reach_spend_limit()  # the schedule is refused the next session
    trainer.end()
    assert ended_after_a_tick() == (True, 3)
    assert len(modal.named("coordinate")) == 3


def hourly_rates_in_bills(modal):
    bills = [json.loads(path.read_text()) for path in modal.root.glob("checkpoints/.bills/mine/*")]
    return {round(3600 * b["dollars"] / b["seconds"], 2) for b in bills if "seconds" in b}


@pytest.mark.slow
@pytest.mark.parametrize("tells_containers", [True, False])
def test_max_dollars_buys_what_todays_prices_allow(modal, flags, trainer, tells_containers):
    modal.rates, modal.tells_containers_rates = (
        rates_at(gpu=20, core=0.1, gib=0.01),
        tells_containers,
    )
    trainer.does("pass")
    trainer.end()
    said = modal.run(*flags, "--hours", 12, "--max-dollars", 41.5).ok().out
    assert "A session of 2 h on A100-80GB costs about $41.50" in said  # at $20.75 an hour
    assert "at $0.99 an hour" in said and "table" not in said
    assert hourly_rates_in_bills(modal) == {0.99, 20.75}
    assert 7100 < modal.named("train")[0].definition.timeout_secs - 900 <= 7200


@pytest.mark.slow
def test_each_session_of_a_chain_is_billed_at_the_prices_of_its_day(modal, flags, trainer):
    modal.rates = rates_at(gpu=10, core=0.1, gib=0.01)
    trainer.does("pass")
    trainer.end()
    modal.run(verb=("deploy",)).ok()
    modal.run("chain", *flags, "--max-dollars", 30).ok()
    for gpu in (20, 1000):
        wait_for(modal.is_idle, 200)
        modal.rates = rates_at(gpu=gpu, core=0.1, gib=0.01)
        modal.tick()
    wait_for(modal.is_idle)
    assert hourly_rates_in_bills(modal) == {0.99, 10.75, 20.75}
    assert "the spending limit is reached" in modal.chain("mine")["ended"]


def test_the_table_stands_in_for_prices_that_modal_does_not_tell_and_a_b300_is_warned_of(modal):
    modal.run(verb=("deploy",)).ok()
    said = modal.run("chain", "--gpu", "b300", "--hours", 10, "--cron", "0 22 29 2 *").ok().out
    assert f"costs about ${10 * Hardware.with_gpu('B300').dollars_per_hour:.2f}" in said
    assert "WorkspaceBillingRates" in modal.requests and "table from 2026" in said
    assert said.count("CUDA 13.1") == 1


@pytest.mark.parametrize("gpu", [*(c.name for c in CARDS.values() if c.on_modal), "H100!", "B200+"])
def test_each_of_modals_cards_finds_its_rate(gpu):
    rates = {name: float(text) for name, text in rates_at(gpu=100, core=0.1, gib=0.01).items()}
    assert Hardware(10, 100, f"{gpu}:2").dollars_per_hour_at(rates) == pytest.approx(202.03)


@pytest.mark.parametrize("dollars", [0, -1, math.nan, math.inf])
def test_a_rate_that_would_turn_the_limit_off_is_not_used(dollars):
    hardware, rates = Hardware.with_gpu("H100"), {"gpu_hour_cost_h100": dollars}
    assert hardware.dollars_per_hour_at(rates) == hardware.dollars_per_hour
