"""The model card of an export."""

import json
import re
from collections.abc import Mapping

from clanker.export.engines import engine_guide
from clanker.model_loading.files import ModelFiles
from clanker.recipe.files import encode_recipe
from clanker.recipe.schema import Recipe
from clanker.run_folder.measured_speed import describe_speed

_CARD = """\
---
{metadata}
---

# {name}

{description}

| | |
|---|---|
{rows}

## Sampling

{usage}
## Recipe

{recipe}
"""
_BIDIRECTIONAL_USAGE = """\
`transformers` 5.27 or newer loads it with no remote code. Older versions ignore `is_causal: false`
without a word, and give wrong logits.

**Plain `.generate()` is not diffusion**: it decodes left to right, and gives nonsense here. The
model predicts each masked token at its own position, unshifted. The simplest sampler is:

```python
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(THIS_MODEL)
model = AutoModelForCausalLM.from_pretrained(THIS_MODEL)
mask, count = tokenizer.mask_token_id, 32
prompt = tokenizer.encode("Once upon a time", add_special_tokens=False)
ids = torch.tensor([prompt + [mask] * count])
with torch.no_grad():
    for place in len(prompt) + torch.randperm(count):
        logits = model(ids).logits[0, place]
        logits[mask] = -torch.inf
        ids[0, place] = torch.multinomial(logits.softmax(-1), 1)
print(tokenizer.decode(ids[0]))
```
"""
_CAUSAL_USAGE = """\
Stock `transformers` generates from it left to right, as from any causal model:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(THIS_MODEL)
model = AutoModelForCausalLM.from_pretrained(THIS_MODEL)
inputs = {inputs}
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=32)[0]))
```
"""
_TEXT_INPUTS = 'tokenizer("Once upon a time", return_tensors="pt")'
_CHAT_INPUTS = """tokenizer.apply_chat_template(
    [{"role": "user", "content": "Hello!"}], add_generation_prompt=True, return_tensors="pt"
)"""
_ADAPTER_USAGE = """\
These files hold the adapter alone, and clankerDiffusion fetches its parent. For a folder that stock
`transformers` loads: `clanker export THIS_MODEL --out FOLDER`.
"""
_PEFT_USAGE = """\
These files hold a LoRA, for the parent's left-to-right mode and with the parent's tokenizer:

```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained(THIS_MODEL)
```
"""
_OWN_USAGE = """\
With clankerDiffusion installed:

    clanker sample THIS_MODEL --prompt "Once upon a time"

"""


def model_card(model: ModelFiles, vocab_size: int, *, has_chat: bool) -> str:
    made = model.provenance
    assert made is not None
    is_inherited = made.init_from and made.recipe.trained_context(made.progress) < model.context
    by_whom = ", by its parent" if made.recipe.trains_noisy_only or is_inherited else ""
    facts = {
        "Parameters": f"{model.shape.parameters(vocab_size):,}",
        "Trained on": f"{made.tokens:,} tokens ({made.progress:.0%} of its budget)",
        "Data": _sources(made.recipe),
        "Started from": made.init_from and _as_text(made.init_from),
        "LoRA rank": made.recipe.lora_rank,
        "Context trained for": f"{model.context:,} tokens{by_whom}",
        "Context measured to work": f"{made.reach:,} tokens" if made.reach else "not measured",
    }
    if made.val_nelbo is not None:
        facts[f"Validation bound at context {made.recipe.seq_len:,}"] = (
            f"{made.val_nelbo:.3f} nats per token, {made.val_bits_per_byte:.3f} bits per byte"
        )
    description, usage = model.stage.kind.description, _BIDIRECTIONAL_USAGE
    if model.is_interim:
        description += " Its run was meant to go on: it is not a diffusion model yet."
    if made.recipe.trains_noisy_only:
        description += (
            " Its parent's weights are unchanged, and only masked blocks use its adapter."
        )
    if not model.weight_files:
        usage = _ADAPTER_USAGE
    elif model.stage.kind.has_causal_mode:
        usage = _CAUSAL_USAGE.format(inputs=_CHAT_INPUTS if has_chat else _TEXT_INPUTS)
    return _card(model, description, facts, _OWN_USAGE + usage)


def peft_card(model: ModelFiles) -> str:
    made = model.provenance
    assert made is not None
    facts = {
        "Parent": _as_text(str(made.init_from)),
        "LoRA rank": made.recipe.lora_rank,
        "Trained on": f"{made.tokens:,} tokens ({made.progress:.0%} of its budget)",
        "Data": _sources(made.recipe),
    }
    return _card(model, "A LoRA, trained with clankerDiffusion.", facts, _PEFT_USAGE, "peft")


def drafter_card(model: ModelFiles) -> str:
    made = model.provenance
    assert made is not None and made.recipe.drafter is not None
    own_answers = not made.recipe.data.keep_answers
    facts = {
        "Parent": _as_text(str(made.init_from)),
        "Parameters": f"{made.recipe.trainable_parameters(0):,}",
        "Trained on": f"{made.tokens:,} tokens ({made.progress:.0%} of its budget)",
        "Prompts" if own_answers else "Data": _sources(made.recipe),
        "Started from": _as_text(made.recipe.drafter.init_from or ""),
        "Tokens a pass on held-out prompts": made.val_tokens_per_pass
        and f"{made.val_tokens_per_pass:.2f}, greedy",
        "Speed": "not measured. `clanker eval THIS_MODEL --speed` times it on a machine",
    }
    gguf = "For llama.cpp: `clanker export THIS_MODEL --format gguf --out drafter.gguf`."
    usage = f"{engine_guide(model, 'THIS_MODEL', 'drafter.gguf')}\n\n{gguf}\n"
    return _card(model, model.stage.kind.description, facts, _OWN_USAGE + usage)


def _card(
    model: ModelFiles,
    description: str,
    facts: Mapping[str, object],
    usage: str,
    library: str = "transformers",
) -> str:
    made = model.provenance
    assert made is not None
    facts = dict(facts)
    if made.speed is not None:
        facts["Speed"] = _as_text(describe_speed(made.speed))
    if made.beside_parent is not None:
        facts["Beside its parent"] = str(made.beside_parent)
    facts |= {_as_text(score.label): _as_text(score.in_words) for score in made.task_scores or ()}
    recipe = encode_recipe(made.recipe).decode().splitlines()
    from_hub = made.parent is not None and made.parent.revision is not None
    metadata = {
        "library_name": library,
        "tags": model.stage.kind.tags,
        "base_model": made.init_from if from_hub else None,
        "license": made.parent and made.parent.license,
    }
    return _CARD.format(
        metadata="\n".join(f"{key}: {json.dumps(item)}" for key, item in metadata.items() if item),
        name=_as_text(made.name),
        description=description,
        usage=usage,
        rows="\n".join(f"| {label} | {value} |" for label, value in facts.items() if value),
        recipe="\n".join(f"    {line}".rstrip() for line in recipe),
    )


def _sources(recipe: Recipe) -> str:
    return ", ".join(map(_as_text, recipe.data.source or ()))


def _as_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#!~$\n]", lambda match: f"&#{ord(match[0])};", text)
