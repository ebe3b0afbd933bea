"""A workspace's payment method, spend limit and prices, with Modal's real client and runtime."""

import pytest

from tests.support.commands import wait_for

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
    assert_said_once(modal.run("chain", "--run", "mine", "--resume"), AT_LIMIT)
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
