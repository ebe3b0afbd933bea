"""Gaps of open length, editing, and a server's `suffix`."""

import openai
import pytest

import clanker as api
from tests.support.commands import clanker
from tests.support.server import serving

WHOLE = "The colour of the kettle is red. It stood by the barn."
CUTS = ["red", "is red", "stood by the", "of", "colour of the", "The colour", "It stood"]


@pytest.fixture(scope="module")
def model(facts_run):
    return api.load(facts_run)


def test_a_gap_takes_the_length_that_fits(model):
    texts = [WHOLE.replace(words, "<|mask:1-9|>", 1) for words in CUTS]
    texts.append("The colour of <|mask:0-5|> kettle is <|mask:1-6|>. It stood by the barn.")
    texts.append("The colour<|mask:0-5|> of the kettle is <|mask:1|>. It stood by the barn.")
    assert model.infill(texts, temperature=0) == [WHOLE] * len(texts)


def test_chosen_or_unlikely_words_are_written_again(model, facts_run):
    wrong = WHOLE.replace("red", "blue")
    assert model.edit(wrong, ["blue"], temperature=0) == [WHOLE]
    assert model.edit(wrong, ["is", "blue", "stood by"], temperature=0) == [WHOLE]
    assert model.edit(WHOLE.replace("stood", "kettle"), 1, temperature=0) == [WHOLE]
    sample = ["sample", facts_run, "--temperature", 0, "--prompt"]
    assert clanker(*sample, wrong, "--rewrite", "blue").ok().out.strip() == WHOLE
    odd = WHOLE.replace("of", "barn", 1)
    assert clanker(*sample, odd, "--rewrite-worst", 1).ok().out.strip() == WHOLE


@pytest.mark.parametrize("gap", ["<|mask:8-1|>", "<|mask:0-0|>", "<|mask:1-65|>"])
def test_lengths_that_cannot_be_are_refused(model, gap):
    with pytest.raises(api.ClankerError, match="must rise"):
        model.infill(f"The {gap} is red.")


def test_words_that_are_not_there_and_a_causal_model_are_refused(model, chat_run):
    with pytest.raises(api.ClankerError, match="does not have the words 'ket'"):
        model.edit(WHOLE, ["ket"])
    with pytest.raises(api.ClankerError, match="cannot fill gaps"):
        api.load(chat_run).edit(WHOLE, 1)


def test_the_server_fills_a_middle_gaps_and_spans(facts_run):
    with serving(facts_run) as client:

        def ask(prompt, **more):
            return client.completions.create(model="", prompt=prompt, temperature=0, **more)

        for words in CUTS[:5]:
            before, _, after = WHOLE.partition(words)
            reply = ask(before, suffix=after)
            assert (reply.choices[0].text, reply.choices[0].finish_reason) == (words, "stop")
            chunks = ask(before[:-1], suffix=after, stream=True, max_tokens=500)
            assert "".join(chunk.choices[0].text for chunk in chunks) == f" {words}"
        assert ask(WHOLE[:10], suffix=WHOLE[10:]).choices[0].text == ""
        assert ask("The", suffix=WHOLE[17:], stop=" of").choices[0].text == " colour"
        assert ask(WHOLE.replace("is red", "<|mask:1-8|>")).choices[0].text == WHOLE
        wrong = WHOLE.replace("red", "blue")
        assert ask(wrong, extra_body={"rewrite": [[28, 32]]}).choices[0].text == WHOLE
        with pytest.raises(openai.BadRequestError, match="left to right"):
            ask("The", extra_body={"response_format": {"type": "json_object"}})
