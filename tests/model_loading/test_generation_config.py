"""A parent's stop ids and sampling settings reach its children, and their exports."""

import json
import shutil

import pytest
import transformers

import clanker as api
from clanker.errors import UsageError
from clanker.export.hf import write_hf
from clanker.inference.options import SamplingOptions
from clanker.model_loading.files import open_model
from clanker.model_loading.generation_config import read_generation, sampling_in
from clanker.serving.options import CapacityOptions
from clanker.serving.service import Service
from tests.support.commands import clanker
from tests.support.models import STOPS, load, make_parent_with_start_token, train_from

OWN = {"temperature": 2.5, "top_p": 0.7, "top_k": 40}
SETTINGS = {"do_sample": True, "repetition_penalty": 1.1, **OWN}
QUESTION = [{"role": "user", "content": "Who sees the cat?"}]


@pytest.fixture(scope="module")
def made(tmp_path_factory, data, corpus):
    """A run that needs its parent no more, and its export."""
    folder = tmp_path_factory.mktemp("generation")
    tokenizer = make_parent_with_start_token(folder / "parent", data, **SETTINGS)[1]
    api.prepare(folder / "data", source=str(corpus), tokenizer=str(folder / "parent"))
    train_from(folder / "parent", "blocks", folder / "data", folder / "run").ok()
    shutil.rmtree(folder / "parent")
    write_hf(open_model(str(folder / "run")), folder / "export")
    return folder, tokenizer.convert_tokens_to_ids(list(STOPS))


def test_an_export_has_them_all(made):
    folder, stop_ids = made
    config = transformers.GenerationConfig.from_pretrained(folder / "export").to_dict()
    assert config.items() >= SETTINGS.items() and config["eos_token_id"] == stop_ids


@pytest.mark.parametrize("name", ["run", "export"])
def test_a_sample_ends_at_each_stop_id(made, name):
    model = load(made[0] / name)
    requests = [model.continuation("A", 60, number) for number in range(64)]
    samples = model.generator().run(requests, SamplingOptions(temperature=50, top_p=1))
    assert {sample.stopped_by for sample in samples} - {None} == set(made[1])


def test_answers_start_from_the_settings_and_a_flag_outranks_them(made):
    model, short = api.load(made[0] / "run"), {"max_new_tokens": 16, "seed": 1}
    answer = model.chat(QUESTION, **short)
    assert answer == model.chat(QUESTION, **short, **OWN)
    assert answer != model.chat(QUESTION, **short, temperature=0.8)
    flags, line = ["--seed", 1, "--max-new-tokens", 16], QUESTION[0]["content"]
    asked = clanker("sample", made[0] / "export", "--chat", "--prompt", line, *flags, "--json")
    assert asked.json()["text"] == answer
    chat = clanker("chat", made[0] / "export", *flags, stdin=line.encode()).ok()
    assert (
        chat.out.strip()
        == clanker("sample", made[0] / "run", "--chat", "--prompt", line, *flags).out.strip()
    )
    assert "--temperature 2.5" in chat.err and "repetition_penalty" in chat.err


def test_the_server_starts_from_them_under_its_flags_and_the_request(made):
    service = Service(load(made[0] / "export"), SamplingOptions(top_p=0.5), CapacityOptions())
    body = json.dumps({"messages": QUESTION, "top_k": 3}).encode()
    options = service.chat(body, lambda: None)[1].choices[0].options
    assert (options.temperature, options.top_p, options.top_k) == (2.5, 0.5, 3)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"eos_token_id": 2, "temperature": None}, {}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0, "top_p": 1}),
        ({"do_sample": True, "top_k": 0}, {"temperature": 1, "top_p": 1}),
        ({"temperature": 0.6, "top_k": -1}, {"temperature": 0.6, "top_p": 1}),
    ],
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_settings_are_read_as_their_authors_mean_them(table, expected, file, tmp_path):
    (tmp_path / file).write_text(json.dumps(table), encoding="utf-8-sig")
    assert sampling_in(read_generation(tmp_path)) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not a valid JSON"),
        ('{"top_p": 7}', "top_p"),
        ('{"temperature": "0.6"}', "temperature"),
        ('{"eos_token_id": "</s>"}', "eos_token_id"),
    ],
)
def test_a_damaged_file_is_refused_by_its_cause(content, cause, tmp_path):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(UsageError, match=f"{cause} "):
        read_generation(tmp_path)
