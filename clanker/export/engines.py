"""The engines that run a drafter: each one's command, and the parents that it cannot use.

The lists come from the source of llama.cpp of October 2026, vLLM 0.36 and SGLang 1.0.
"""

import json
import shlex
from pathlib import Path

from clanker.data.chat_format import ChatFormat
from clanker.errors import UsageError
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.generation_config import unsupported_in
from clanker.model_loading.hf_config import CONFIG_FILE

_PARENT = "THE_PARENT"
_GEMMA = ("gemma", "gemma2", "gemma3", "gemma3_text")
_NO_HIDDEN_STATES = {
    "llama.cpp and Ollama": ("qwen2", "smollm3", "phi3", "mistral3", "gemma3", "gemma3_text"),
    "vLLM": _GEMMA,
    "SGLang": ("qwen2", *_GEMMA),
}
_TRANSFORMERS = """\
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({parent})
parent = AutoModelForCausalLM.from_pretrained({parent})
parent.to("cuda" if torch.cuda.is_available() else "cpu")
drafter = AutoModel.from_pretrained({folder}, dtype=parent.dtype, block_size={block_len})
inputs = {inputs}
ids = parent.generate(
    **inputs.to(parent.device),
    assistant_model=drafter.to(parent.device),
    speculation_type="dflash",
    max_new_tokens=128,{settings}
)
print(tokenizer.decode(ids[0]))"""
_TEXT_INPUTS = 'tokenizer("Once upon a time", return_tensors="pt")'
_CHAT_INPUTS = """tokenizer.apply_chat_template(
    [{{"role": "user", "content": "Hello!"}}],
    add_generation_prompt=True,
    return_tensors="pt",{arguments}
)"""


def best_drafts(model: ModelFiles) -> int:
    """Those of the last `eval --speed`, or else all that it was trained for."""
    speed = model.provenance.speed if model.provenance else None
    return speed.drafts if speed else (model.stage.kind.block_len(model.stage) or 2) - 1


def unusable_engines(model_type: str) -> list[str]:
    return [engine for engine, types in _NO_HIDDEN_STATES.items() if model_type in types]


def engine_warning(model_type: str) -> str | None:
    if not (engines := unusable_engines(model_type)):
        return None
    return (
        f"A parent of the type {model_type} gives no hidden states to a drafter in "
        f"{', '.join(engines)}, so it cannot be sped up there."
    )


def _loadable_parent(model: ModelFiles) -> str:
    """Its Hub id or its folder, if other programs can load it from there."""
    made = model.provenance
    assert made is not None and made.parent is not None
    place = model.parent_place or str(made.init_from)
    is_folder = Path(place).is_absolute() and Path(place, CONFIG_FILE).exists()
    return place if is_folder or model.parent_place or made.parent.revision else _PARENT


def engine_guide(model: ModelFiles, folder: str | None, file: str | None) -> str:
    """As Markdown that reads as plain text. `folder` is the export's, and `file` its GGUF."""
    made, chat = model.provenance, ChatFormat.beside(model.tokenizer_file)
    assert made is not None and made.recipe.drafter is not None
    parent, drafts = _loadable_parent(model), best_drafts(model)
    penalties = unsupported_in(model.generation())
    model_type, arguments = made.recipe.drafter.parent.model_type, (chat and chat.arguments) or {}
    commands = {}
    if folder is not None:
        given = "".join(f"\n    {name}={value!r}," for name, value in arguments.items())
        config = {"method": "dflash", "model": folder, "num_speculative_tokens": drafts}
        commands["transformers", "5.27 or newer"] = _TRANSFORMERS.format(
            parent=repr(parent),
            folder=repr(folder),
            block_len=drafts + 1,
            settings="\n    repetition_penalty=1.0," if "repetition_penalty" in penalties else "",
            inputs=_CHAT_INPUTS.format(arguments=given) if chat else _TEXT_INPUTS,
        )
        commands["vLLM", "checked against its source, not run"] = shlex.join(
            ["vllm", "serve", parent, "--speculative-config", json.dumps(config)]
        )
        commands["SGLang", "checked against its source, not run"] = (
            f"python -m sglang.launch_server --model-path {shlex.quote(parent)} "
            f"--speculative-algorithm DFLASH --speculative-draft-model-path {shlex.quote(folder)} "
            f"--speculative-num-draft-tokens {drafts + 1}"
        )
    if file is not None:
        note = "build 9832 or newer, with the parent's own GGUF; Ollama is not run by us"
        commands["llama.cpp and Ollama", note] = (
            f"llama-server -m PARENT.gguf -md {shlex.quote(file)} --spec-type draft-dflash "
            f"--spec-draft-n-max {drafts}\n\n# Ollama's Modelfile\nFROM PARENT.gguf\n"
            f"DRAFT {json.dumps(file)}\nPARAMETER draft_num_predict {drafts}"
        )
    parts = [
        f"{engine} ({note}):\n\n" + "\n".join(f"    {line}".rstrip() for line in text.splitlines())
        for (engine, note), text in commands.items()
        if engine not in unusable_engines(model_type)
    ]
    if parent == _PARENT and folder is not None:
        parts.append(
            f"{_PARENT} stands for the parent's folder. For a run of your own, that is what "
            "`clanker export` makes of it."
        )
    own = f", and the parent's own {' and '.join(penalties)}," if penalties else ""
    parts.append(
        f"Its figures are for plain greedy decoding. Sampling{own} may accept fewer drafts."
    )
    if arguments:
        parts.append(
            "It was trained with these template arguments, and drafts badly with others:\n\n"
            f"    {json.dumps(arguments)}"
        )
    if file is not None and model_type != "llama":
        parts.append("Only Llama parents are tested in llama.cpp.")
    return "\n\n".join([*parts, *filter(None, [engine_warning(model_type)])])


def refuse_to_serve_drafter(model: ModelFiles) -> None:
    if model.is_drafter:
        raise UsageError(
            "A drafter is served with its parent, by an engine. Export it with `clanker export "
            "MODEL --out drafter`, or with `--format gguf --out drafter.gguf`, and then run one."
            f"\n\n{engine_guide(model, 'drafter', 'drafter.gguf')}"
        )
