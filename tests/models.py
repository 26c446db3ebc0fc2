"""Tiny random models of each family, made and saved by transformers."""

import copy

import tokenizers
import torch
import transformers

SMALL = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4, vocab_size=160)
SMALL |= dict(num_key_value_heads=2, max_position_embeddings=256, pad_token_id=None, bos_token_id=1, eos_token_id=2)
LLAMA_3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LONGROPE = dict(type="longrope", short_factor=[1 + i / 10 for i in range(6)], long_factor=[2.0 + i for i in range(6)])
FAMILIES = {
    "llama-2": ("llama", dict(num_key_value_heads=4)),
    "llama-3": (
        "llama",
        dict(rope_scaling=LLAMA_3 | dict(original_max_position_embeddings=32), tie_word_embeddings=True),
    ),
    "llama, biased": ("llama", dict(attention_bias=True, mlp_bias=True, rope_scaling=dict(type="linear", factor=2.0))),
    "llama, dynamic": ("llama", dict(max_position_embeddings=32, rope_scaling=dict(type="dynamic", factor=2.0))),
    "mistral": ("mistral", dict(sliding_window=9, head_dim=32)),
    "qwen-2.5": ("qwen2", dict(rope_scaling=dict(type="yarn", factor=4.0, original_max_position_embeddings=64))),
    "qwen-2, windowed": ("qwen2", dict(use_sliding_window=True, sliding_window=7, max_window_layers=1)),
    "qwen-3": ("qwen3", dict(head_dim=32)),
    "gemma-2": (
        "gemma2",
        dict(
            head_dim=32,
            sliding_window=8,
            query_pre_attn_scalar=20,
            attn_logit_softcapping=2.0,
            final_logit_softcapping=3.0,
        ),
    ),
    "gemma-3": (
        "gemma3_text",
        dict(
            head_dim=32, sliding_window=8, sliding_window_pattern=2, rope_scaling=dict(rope_type="linear", factor=8.0)
        ),
    ),
    "phi-3": (
        "phi3",
        dict(rope_scaling=LONGROPE, original_max_position_embeddings=32, partial_rotary_factor=0.75, sliding_window=20),
    ),
}


def randomised(model):
    """The usual initial values leave norms at 1, biases at 0 and attention flat, which would hide mistakes."""
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        tensor.data.normal_(0.7 * ("norm" in name), 0.3 if tensor.ndim == 1 else tensor.shape[1] ** -0.5)
    return model.eval()


def save(family, folder, **options):
    model_type, keys = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SMALL | keys))
    model = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder, **options)
    return model


def save_tokenizer(folder):
    """One token a character, a start token, and a chat template that adds its own."""
    vocab = {"<unk>": 0, "<s>": 1} | {chr(code): code for code in range(2, 128)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>"))
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ '>' * add_generation_prompt }}"
    )
    tokenizer.save_pretrained(folder)
