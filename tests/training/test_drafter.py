"""--recipe draft as a run: answering, training, and what must survive."""

import json
import signal

import numpy as np
import pytest
import torch
import transformers

from clanker.data.answers import Answers
from clanker.run_folder.metrics import of_kind, read_metrics
from clanker.run_folder.run import RunFolder
from tests.support.commands import KILL, before_call, clanker
from tests.support.drafters import DRAFT, LEARNING, make_stock_parent, write_prompts
from tests.support.runs import assert_close_weights, status

PASS = "clanker.inference.stock_answers:Answerer._next_tokens"
ANSWER = "clanker.inference.stock_answers:Answerer.answer"
UPDATE = "clanker.training.drafting.engine:DraftEngine.step"
WAIT = before_call(
    "clanker.training.drafting.session:DraftSession._step", "args[0].leader.saver.wait()"
)


@pytest.fixture(scope="module")
def shared(made_once, data):
    """A parent, its prompts, and an uninterrupted run named twin."""

    def make(folder):
        make_stock_parent(folder / "parent", data, "gemma3_text", **LEARNING)
        write_prompts(folder / "prompts.jsonl")
        clanker(*command(folder, folder), "--run", "twin", "--val-every", 12).ok()

    return made_once("drafter", make)


def command(shared, root):
    places = ["--runs-root", root, "--data-root", root / "data", "--run", "run"]
    inputs = ["--init-from", shared / "parent", "--source", shared / "prompts.jsonl"]
    return ["launch", *DRAFT, *places, *inputs, "--steps", 24, "--set", "drafter.answer_passes=1"]


def answers_of(run):
    return Answers.read(*RunFolder(run).checkpoints()[0].tensor_files("answers"))


def events(run, kind):
    return of_kind(read_metrics(run / "metrics.jsonl"), kind)


def test_the_parent_answers_each_prompt_once_as_generate_does(shared):
    answers = answers_of(shared / "twin")
    parent = transformers.AutoModelForCausalLM.from_pretrained(shared / "parent")
    documents = [answers[number] for number in range(len(answers))]
    assert len({tuple(each.tokens[~each.scored]) for each in documents}) == len(answers) == 64
    for document in documents[::13]:
        prompt = torch.tensor(document.tokens[~document.scored])[None]
        expected = parent.generate(prompt, max_new_tokens=16, do_sample=False, pad_token_id=0)
        assert document.tokens.tolist() == expected[0].tolist()


def test_answering_comes_before_the_schedule_and_is_no_part_of_a_budget_in_steps(shared):
    run = shared / "twin"
    answered, steps = events(run, "answers"), events(run, "step")
    assert [each["step"] for each in answered + steps] == list(range(1, 30))
    assert [each["progress"] for each in steps] == pytest.approx(np.arange(1, 25) / 24)
    first, *_, last = events(run, "validation")
    assert last["val_draft_loss"] < first["val_draft_loss"]
    assert status(run).val_tokens_per_pass == last["val_tokens_per_pass"]
    assert f"{last['val_tokens_per_pass']:.2f} tokens a pass" in clanker("status", run).ok().out


def test_a_run_killed_while_answering_and_while_training_ends_bit_for_bit(shared, tmp_path):
    launch, run = [*command(shared, tmp_path), "--ckpt-every", 2], tmp_path / "run"
    for target, call, saved in ((PASS, 56, 2), (UPDATE, 10, 14)):
        hook = WAIT + before_call(target, f"if calls == {call}: {KILL}")
        assert clanker(*launch, hook=hook).code == -signal.SIGKILL
        assert status(run).step == saved
    clanker(*launch).ok()
    assert status(run).weights_sha256 == status(shared / "twin").weights_sha256
    assert answers_of(run).tokens.tolist() == answers_of(shared / "twin").tokens.tolist()


def test_a_signal_gives_up_the_batch_and_keeps_the_earlier_answers(shared, tmp_path):
    hook = before_call(PASS, "assert calls < 41\nif calls == 40: signal.raise_signal(15)")
    assert clanker(*command(shared, tmp_path), hook=hook).code == 128 + signal.SIGTERM
    assert status(tmp_path / "run").step == 2
    assert "still answering" in clanker("status", tmp_path / "run").ok().out


def test_another_machine_goes_on_from_the_mirror_without_answering_again(shared, tmp_path, hub):
    flags = ["--hf-repo", "me/drafter"]
    first = clanker(*command(shared, tmp_path / "a"), *flags, "--stop-at-step", 3, env=hub.env())
    hook = before_call(ANSWER, "assert calls <= 2")
    assert first.ok() and status(tmp_path / "a/run").progress == 0
    clanker(*command(shared, tmp_path / "b"), *flags, env=hub.env(), hook=hook).ok()
    assert status(tmp_path / "b/run").weights_sha256 == status(shared / "twin").weights_sha256


@pytest.mark.slow
def test_two_ranks_share_the_answers_and_the_gradient(shared, tmp_path):
    clanker(*command(shared, tmp_path), "--ranks", 2, "--val-every", 12).ok()
    run, twin = tmp_path / "run", shared / "twin"
    assert answers_of(run).tokens.tolist() == answers_of(twin).tokens.tolist()
    assert_close_weights(run, twin, tolerance=0.02)
    assert status(run).val_tokens_per_pass == pytest.approx(status(twin).val_tokens_per_pass, 0.05)


def test_answering_takes_only_its_share_of_a_budget_in_hours(shared, tmp_path):
    hook = (
        "from clanker.system.processes import AwakeClock\nnow = [0]\n"
        "AwakeClock.__call__ = lambda self: now[0]\n"
        + before_call(ANSWER, "now[0] += 9")
        + before_call(UPDATE, "now[0] += 9")
    )
    launch = [each for each in command(shared, tmp_path) if each not in ("--steps", 24)]
    clanker(
        *launch, "--budget-hours", 63 / 3600, "--set", "drafter.answer_share=0.4", hook=hook
    ).ok()
    run = tmp_path / "run"
    assert [each["answers"] for each in events(run, "answers")][:1] == [0]
    assert len(events(run, "answers")) == 3 and len(answers_of(run)) < 64
    assert [each["progress"] for each in events(run, "step")] == pytest.approx([0.25, 0.5, 0.75, 1])


def test_plain_text_is_trained_on_as_it_is(shared, corpus, tmp_path):
    launch = [
        corpus if each == shared / "prompts.jsonl" else each for each in command(shared, tmp_path)
    ]
    said = clanker(*launch, "--val-every", 99).ok().err
    answers = answers_of(tmp_path / "run")
    assert len(answers) == answers.held_out and "0 answers" in said
    assert status(tmp_path / "run").val_tokens_per_pass >= 1


def test_long_prompts_are_counted_when_cut_and_stay_whole_in_validation(shared, tmp_path):
    lines = (json.dumps({"prompt": f"{n} " + "the cat " * 12}) for n in range(30))
    (tmp_path / "long.jsonl").write_text("\n".join(lines))
    launch = [
        tmp_path / "long.jsonl" if e == shared / "prompts.jsonl" else e
        for e in command(shared, tmp_path)
    ]
    said = clanker(*launch, "--seq-len", 32, "--stop-at-step", 2).ok().err
    answers = answers_of(tmp_path / "run")
    assert "longer than the 16 tokens" in said
    assert answers.prompt_lengths[0] > 16 == answers.prompt_lengths[-1]


def test_a_divergence_goes_back_without_losing_the_answers(shared, tmp_path):
    spoil = "if calls == 12: args[0].drafter.norm.weight.data *= -300"
    hook = before_call(UPDATE, spoil) + before_call(ANSWER, "assert calls <= 5")
    clanker(*command(shared, tmp_path), hook=hook).ok()
    assert status(tmp_path / "run").divergences == 1
    assert status(tmp_path / "run").state == "finished"


@pytest.mark.slow
def test_a_sweep_ranks_drafters_by_their_tokens_a_pass(shared, tmp_path):
    _, *flags = command(shared, tmp_path)
    flags += ["--val-every", 99, "--lr-scale", "0.0001,4", "--steps", 100, "--json"]
    result = clanker("sweep", *flags).json()
    assert result["winner"].endswith("4") and result["lead"] > 0
    assert "Tokens a pass" in next(tmp_path.rglob("*.html")).read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--answer-tokens", 60], "--seq-len"),
        (["--d-model", 64], "parent's width"),
        (["--set", "drafter.target_layers=[1,3]"], "0 to 2"),
        (["--recipe", "causal"], "cannot be used"),
    ],
)
def test_what_no_engine_could_run_is_refused(shared, tmp_path, flags, words):
    clanker(*command(shared, tmp_path), *flags).refused(words)
    assert not (tmp_path / "data").exists()


def test_a_missing_transformers_is_named_before_the_data_is_prepared(shared, tmp_path):
    hook = "import sys\nsys.modules['transformers'] = None"
    clanker(*command(shared, tmp_path), hook=hook).refused(".[draft]")
    assert not (tmp_path / "data").exists()


def test_a_parent_is_needed_and_must_be_whole_and_causal(shared, trained, tmp_path):
    launch = ["launch", *DRAFT, "--runs-root", tmp_path]
    clanker(*launch).refused("--init-from")
    clanker(*launch, "--init-from", trained).refused("bidirectional")
    config = json.loads((shared / "parent/config.json").read_text())
    (tmp_path / "small").mkdir()
    (tmp_path / "small/config.json").write_text(
        json.dumps(config | {"quantization_config": {"a": 1}})
    )
    clanker(*launch, "--init-from", tmp_path / "small").refused("quantized")
