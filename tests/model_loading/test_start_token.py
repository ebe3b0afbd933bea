"""A parent's start token precedes every text of a new run, and none of a released one."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import clanker as api
from clanker.data.folder import DataFolder
from clanker.data.options import PrepOptions
from clanker.data.rows import Rows
from clanker.data.tokenizer import Tokenizer
from clanker.export.hf import write_hf
from clanker.inference.filling import filled
from clanker.inference.options import SamplingOptions
from clanker.model import BlockDiffusion, Causal, Diffusion
from clanker.model_loading.files import open_model
from clanker.prep.prepare import PrepJob, prepare
from clanker.serving.options import CapacityOptions
from clanker.serving.service import Service
from tests.support.commands import clanker
from tests.support.models import START, load, make_parent_with_start_token, train_from
from tests.support.runs import conversations

TEXT = "The cat sees a garden."
START_ID = 299


@pytest.fixture(scope="module")
def made(tmp_path_factory, data, corpus):
    """The parent, its data by today's rules and by the last release's, and a conversion."""
    folder = tmp_path_factory.mktemp("start")
    stock = make_parent_with_start_token(folder / "parent", data)
    options = PrepOptions((str(corpus),), tokenizer=str(folder / "parent")).with_defaults()
    prepare(folder / "data", PrepJob(options))
    prepare(folder / "released", PrepJob(replace(options, rules=2)))
    train_from(folder / "parent", "convert", folder / "data", folder / "run").ok()
    write_hf(open_model(str(folder / "run")), folder / "export")
    return folder, *stock


def documents_in(folder, split="train"):
    return [ids.tolist() for ids in DataFolder.open(folder).stream(split).documents()]


def stock_loss(stock, ids):
    return float(stock(tokens := torch.tensor([ids]), labels=tokens).loss.detach())


def test_new_documents_begin_with_it_and_released_rules_keep_their_tokens(made):
    for split in ("train", "val"):
        new, old = (documents_in(made[0] / name, split) for name in ("data", "released"))
        assert new == [[START_ID, *ids] for ids in old] and START_ID not in np.concatenate(old)


@pytest.mark.parametrize("has_template", [True, False])
def test_a_conversation_has_it_once(has_template, data, tmp_path):
    make_parent_with_start_token(tmp_path / "parent", data, chat=has_template)
    lines = [json.dumps({"messages": messages}) for messages in conversations()]
    (source := tmp_path / "talks.jsonl").write_text("\n".join(lines))
    out = api.prepare(tmp_path / "data", source=str(source), tokenizer=str(tmp_path / "parent"))
    assert {(ids[0], ids.count(START_ID)) for ids in documents_in(out)} == {(START_ID, 1)}


@pytest.mark.parametrize("name", ["parent", "run", "export"])
def test_greedy_text_and_the_exact_loss_are_the_parents(made, name):
    folder, stock, tokenizer = made
    model = api.load(folder / name)
    for prompt in ("The cat was", ""):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = stock.generate(**inputs, max_new_tokens=10, suppress_tokens=[START_ID])[0]
        expected = tokenizer.decode(ids, skip_special_tokens=True)
        assert prompt + model.generate(prompt, temperature=0, max_new_tokens=10)[0] == expected
    ids, bound = [*tokenizer.encode(TEXT), 298], model.score(TEXT)
    assert bound.tokens == len(ids) - 1
    assert bound.causal_nll == pytest.approx(stock_loss(stock, ids), rel=1e-5)


def test_a_folder_is_scored_with_the_models_start_token_whatever_its_own(made):
    folder = made[0]
    new, old = (
        clanker("eval", folder / "run", "--data-dir", folder / name, "--json").json()["causal_nll"]
        for name in ("data", "released")
    )
    assert new == old


def test_the_server_counts_it_and_does_not_echo_it(made):
    folder, stock, tokenizer = made
    service = Service(load(folder / "run"), SamplingOptions(), CapacityOptions())
    body = json.dumps({"prompt": TEXT, "max_tokens": 0, "echo": True, "logprobs": 0})
    (choice,) = service.complete(body.encode(), lambda: None)[1].choices
    ids = tokenizer.encode(TEXT)
    assert choice.request.given_tokens == len(ids)
    table = choice.score(load(folder / "run").generator().begin(choice.request, choice.options))
    assert "".join(table["tokens"]) == TEXT and table["text_offset"][0] == 0
    rows = stock(torch.tensor([ids])).logits[0].log_softmax(dim=1).detach()
    expected = [float(rows[at - 1, ids[at]]) for at in range(2, len(ids))]
    assert table["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)


def test_gaps_are_filled_after_it_and_it_is_not_printed(made, run):
    train_from(made[0] / "parent", "adapt", made[0] / "data", run).ok()
    assert filled(load(run), "A <|mask:2|> sees.").parts[0] == [START_ID]
    (text,) = api.load(run).infill("A <|mask:2|> sees.")
    assert text.startswith("A") and START not in text


def test_on_released_data_only_a_frozen_parent_keeps_it_and_both_are_warned(made, tmp_path):
    for recipe, start in (("convert", [START_ID]), ("blocks", [])):
        result = train_from(made[0] / "parent", recipe, made[0] / "released", tmp_path / recipe)
        assert "start token" in result.ok().err
        assert load(tmp_path / recipe).continuation("", 1).parts[0] == start


def test_an_export_that_records_none_goes_on_without_it(made, tmp_path):
    out = shutil.copytree(made[0] / "export", tmp_path / "export")
    config = json.loads((out / "config.json").read_text())
    del config["clanker"]["start_id"]
    (out / "config.json").write_text(json.dumps(config))
    plain = Tokenizer.load(made[0] / "data/tokenizer.json").encode(TEXT)
    assert load(out).continuation(TEXT, 1).parts[0] == plain


@pytest.mark.parametrize("kind", [Causal, BlockDiffusion, Diffusion])
def test_training_shows_it_never_predicts_it_and_learns_all_the_text(kind):
    objective, text = kind(mask_id=999, eot_id=998, start_id=997), np.arange(126)
    rows = Rows.of_documents([np.array([997, *text + 200 * n, 998]) for n in range(2)])
    learned, is_alike = set(), []
    for seed in range(40):
        batch = objective.training_batch(rows, 256, 256, torch.Generator().manual_seed(seed))
        targets = [*batch.targets.tolist(), *(batch.noisy.targets.tolist() if batch.noisy else ())]
        assert batch.tokens[0] == 997 and 997 not in targets
        learned.update(targets)
        # Where a document is cut in two, its second part is still trained on.
        spans = batch.tokens.split(list(batch.spans.lengths))
        is_alike += [999 in ids for ids in spans if len(ids) > 1 and ids[0] != 997]
    assert learned >= {*text, *text + 200} and all(is_alike)
