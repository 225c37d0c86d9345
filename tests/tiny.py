"""Real architectures at a tiny size, and pairs with a known truth."""

import copy
import dataclasses
import functools
import json
import random

import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.edits.perturbations import FILLER

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PADDING = "and so on then also more well just very".split()
VOCABULARY = 600


@functools.cache
def _bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [f"{q.prompt} {q.right}" for q in builtin_questions()] + [
        *FILLER,
        " ".join(["", "good", "bad", *PADDING]),
    ] * 30
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    bpe.train_from_iterator(texts, trainer)
    return bpe


def tokenizer(*, adds_bos=False, template=TEMPLATE, permuted=False, **special):
    bpe = copy.deepcopy(_bpe())
    if permuted:
        spec = json.loads(bpe.to_str())
        spec["model"]["vocab"] = {t: i if i < 3 else VOCABULARY + 2 - i for t, i in spec["model"]["vocab"].items()}
        bpe = Tokenizer.from_str(json.dumps(spec))
    if adds_bos:
        bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"} | special
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=template, **special)


def encoder_tokenizer():
    """Like BERT's: it adds its own markers, and has no EOS and no template."""
    bpe = copy.deepcopy(_bpe())
    bpe.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, pad_token="<pad>", cls_token="<s>", sep_token="</s>"
    )


def config(kind, **options):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {
        "max_position_embeddings": 256,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "initializer_range": 0.1,
    }
    if kind != "gpt2":
        sizes["intermediate_size"] = 64
    if kind in ("llama", "qwen2", "qwen3"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 16}
    if kind == "deberta-v2":
        sizes["pooler_hidden_size"] = 32
    return transformers.AutoConfig.for_model(kind, **sizes | options)


def classifier(kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    return transformers.AutoModelForSequenceClassification.from_config(config(kind, num_labels=1, **options)).eval()


def policy(seed=0):
    """It ends an answer after about eight tokens."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config("llama")).eval()
    with torch.no_grad():
        # One shared direction in every state acts as a bias, which the output layer lacks.
        model.model.embed_tokens.weight[:, 0] = 3.0
        model.lm_head.weight[:, 0] = 0.0
        model.lm_head.weight[2] = 0.0
        model.lm_head.weight[2, 0] = 0.95
    return model


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def answer(rng, good):
    return " ".join(["", "good" if good else "bad", *rng.choices(PADDING, k=rng.randrange(1, 14))])


def pairs(count, *, length_bias=0.0, quality=2.0, seed=0):
    """True quality is the word `good` or `bad`. Labels follow it, noise, and length as far as `length_bias` says."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        sides = [answer(rng, rng.random() < 0.5) for _ in range(2)]
        sides.sort(key=lambda text: quality * ("good" in text) + length_bias * len(text.split()) / 4 + rng.gauss(0, 1))
        rows.append({"prompt": f"Q{seed}-{number}?", "chosen": sides[1], "rejected": sides[0]})
    return Dataset.from_list(rows)


def as_messages(row):
    return {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        **{side: [{"role": "assistant", "content": row[side].strip()}] for side in ("chosen", "rejected")},
    }


def args(kind, folder, **options):
    defaults = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "activation_checkpointing": False}
    defaults |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "pad_to_multiple_of": None}
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(output_dir=str(folder), **{k: v for k, v in defaults.items() if k in known} | options)


def reward_args(folder, **options):
    from robust_rlhf import RobustRewardConfig

    return args(RobustRewardConfig, folder, **options)


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def recent_config(kind, **options):
    """Families that need more than `config` gives. `qwen3_5` and `gemma3` are multimodal, as their checkpoints are."""
    attention = {"num_key_value_heads": 2, "head_dim": 16}
    if kind in ("qwen3_5", "gemma3"):
        vision = {"hidden_size": 16, "intermediate_size": 16}
        if kind == "gemma3":
            vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
            options |= {"mm_tokens_per_image": 4}
        else:
            vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
        # As in real checkpoints: no pad id, and rows to spare for the token that Qwen's tokenizer class adds.
        text = recent_config(f"{kind}_text", pad_token_id=None, vocab_size=VOCABULARY + 8).to_dict()
        return transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **options)
    linear = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    linear |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    needed = {
        "qwen3_5_text": attention | linear | {"layer_types": ["linear_attention", "full_attention"]},
        "gemma3_text": attention | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        "gpt_oss": attention | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
        "mixtral": attention | {"num_local_experts": 2},
        "olmo3": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        "modernbert": {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 8},
        "albert": {"embedding_size": 16},
    }
    return config(kind, **needed.get(kind, {}) | options)


def base_checkpoint(folder, kind, auto_class=None):
    """A pretrained model as it is published, with no reward head."""
    encoder = kind in ("bert", "albert", "modernbert", "deberta-v2")
    multimodal = kind in ("qwen3_5", "gemma3")
    published = "MaskedLM" if encoder else "ImageTextToText" if multimodal else "CausalLM"
    torch.manual_seed(0)
    model = (auto_class or getattr(transformers, f"AutoModelFor{published}")).from_config(recent_config(kind))
    return saved(folder, model, encoder_tokenizer() if encoder else tokenizer())
