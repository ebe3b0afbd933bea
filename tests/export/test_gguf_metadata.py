"""What can be seen of a GGUF export without llama.cpp."""

from dataclasses import replace

import pytest

import clanker as api
from clanker.errors import UsageError
from clanker.export.gguf import write_gguf
from clanker.model_loading.files import open_model
from clanker.recipe.schema import Stage
from tests.support.models import START, STOPS, make_parent_with_start_token, train_from

gguf = pytest.importorskip("gguf")


def test_it_has_the_parents_start_token_stop_ids_and_settings(data, corpus, run, tmp_path):
    parent, settings = tmp_path / "parent", {"do_sample": True, "temperature": 0.5, "top_p": 0.75}
    id_of = make_parent_with_start_token(parent, data, **settings)[1].convert_tokens_to_ids
    own = api.prepare(tmp_path / "data", source=str(corpus), tokenizer=str(parent))
    train_from(parent, "convert", own, run).ok()
    write_gguf(open_model(str(run)), file := tmp_path / "m.gguf")
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    assert fields["tokenizer.ggml.add_bos_token"]
    ids = [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eot", "eos", "eom")]
    assert ids == id_of([START, *STOPS])
    sampling = [fields[f"general.sampling.{name}"] for name in ("temp", "top_p", "top_k", "min_p")]
    assert sampling == [0.5, 0.75, 0, 0]


@pytest.mark.parametrize(
    ("objective", "changes", "cause"),
    [
        ("diffusion", {"family": "smollm3"}, "no diffusion model of the family smollm3"),
        ("causal", {"family": "smollm3", "layers_without_rope": (0,)}, "every fourth"),
        ("causal", {"family": "qwen2", "rope_bands": (8, 1, 4, 32)}, "Llama 3's RoPE"),
        ("causal", {"rope_yarn": (4, 16, 8, 1, 1.1)}, "beta_fast"),
        ("diffusion", {"head_dim": 8}, "head size"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(
    objective, changes, cause, twin, tmp_path
):
    model = open_model(str(twin))
    shape = replace(model.shape, qk_norm=False, **changes)
    with pytest.raises(UsageError, match=cause):
        write_gguf(replace(model, shape=shape, stage=Stage(1.0, objective)), tmp_path / "m.gguf")
    assert not any(tmp_path.iterdir())
