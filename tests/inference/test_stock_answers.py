import pytest
import torch

from clanker.errors import ClankerError
from clanker.inference import stock_answers
from clanker.inference.stock_answers import Answerer
from tests.support.drafters import ARCHITECTURES, make_stock_parent

PROMPTS = [list(range(5 + n, 8 + 3 * n)) for n in range(9)]
STOP_IDS = [10, 91, *range(40, 300, 9)]


def one_by_one(model, limit):
    settings = {"max_new_tokens": limit, "do_sample": False, "eos_token_id": STOP_IDS}
    texts = (model.generate(torch.tensor([ids]), pad_token_id=0, **settings) for ids in PROMPTS)
    return [text[0, len(ids) :].tolist() for ids, text in zip(PROMPTS, texts, strict=True)]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_batch_gets_the_answers_that_generate_gives_one_by_one(tmp_path, data, kind, monkeypatch):
    monkeypatch.setattr(stock_answers, "_PREFILL_TOKENS", 50)
    monkeypatch.setattr(stock_answers, "_ROOM_TOKENS", 5)
    model = make_stock_parent(tmp_path, data, kind).double()
    if kind == "qwen3_moe":
        model.float()  # its grouped products have no wider type
    expected = one_by_one(model, 27)
    assert len(set(map(len, expected))) > 1
    assert Answerer(model, STOP_IDS, 9).answer(PROMPTS, 27, lambda: None) == expected


def test_a_batch_that_does_not_fit_is_halved_and_one_prompt_that_does_not_is_named(tmp_path, data):
    model = make_stock_parent(tmp_path, data).double()
    expected, most = one_by_one(model, 9), [2]

    def run_out(_, arguments):
        if len(arguments[0]) > most[0]:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(run_out)
    answerer = Answerer(model, STOP_IDS, 9)
    assert answerer.answer(PROMPTS, 9, lambda: None) == expected
    most[0] = 0
    with pytest.raises(ClankerError, match="even one prompt"):
        answerer.answer(PROMPTS, 9, lambda: None)
