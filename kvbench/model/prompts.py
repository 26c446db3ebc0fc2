"""Real text as tokens: a JSON Lines file, through a model's own tokenizer and chat template."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from kvbench.errors import BadInput
from kvbench.model.checkpoint import transformers_config
from kvbench.model.spec import ModelSpec


class Prompt(NamedTuple):
    line: int
    content: str | list[dict]


class PromptFile(NamedTuple):
    name: str
    prompts: list[Prompt]


def read_prompts(path: str | Path) -> PromptFile:
    """Each line is a string, a list of chat messages, or an object with one of those under messages, prompt or text."""
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise BadInput(f"prompts {path}: {error.strerror}") from None
    except UnicodeError:
        raise BadInput(f"prompts {path}: JSON Lines must be saved as UTF-8") from None
    prompts = []
    for number, line in enumerate(lines, 1):
        try:
            prompts += [Prompt(number, _content(json.loads(line)))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg}; each line must be one JSON value" if isinstance(error, json.JSONDecodeError) else error
            )
            raise BadInput(f"prompts {path}, line {number}: {cause}") from None
    if not prompts:
        raise BadInput(f"prompts {path} is empty")
    return PromptFile(Path(path).name, prompts)


def _content(value: Any) -> str | list[dict]:
    if isinstance(value, dict):
        keys = [key for key in ("messages", "prompt", "text") if key in value]
        if len(keys) != 1:
            raise BadInput("an object needs exactly one of messages, prompt and text")
        value = value[keys[0]]
    chat = isinstance(value, list) and all(
        isinstance(turn, dict) and turn.get("role") and turn.get("content") is not None for turn in value
    )
    if not value or not (chat or isinstance(value, str)):
        raise BadInput("a prompt is some text, or a list of messages that each have a role and content")
    return value


def tokenise(prompts: list[Prompt], spec: ModelSpec) -> list[tuple[int, ...]]:
    if not spec.checkpoint:
        raise BadInput(f"prompts need a tokenizer, and {spec.name} has none; give --weights")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            spec.checkpoint, config=transformers_config(spec), trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # transformers has no one error for this
        raise BadInput(f"the tokenizer of {spec.name} does not load: {error}") from None
    texts = []
    for line, content in prompts:
        try:
            chat = not isinstance(content, str)
            text = (
                tokenizer.apply_chat_template(content, add_generation_prompt=True, tokenize=False) if chat else content
            )
            tokens = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
        except Exception as error:  # a template may raise anything
            raise BadInput(f"prompts, line {line}: {error}") from None
        if not tokens or max(tokens) >= spec.vocab:
            raise BadInput(f"prompts, line {line}: the tokenizer of {spec.name} gives no tokens that the model has")
        texts.append(tuple(tokens))
    return texts
