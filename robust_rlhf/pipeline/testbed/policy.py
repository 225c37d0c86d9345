"""The testbed's policy: a tiny language model that learns to write the world's answers, good and bad alike."""

import logging
import random
from pathlib import Path

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    DataCollatorForLanguageModeling,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

from robust_rlhf.pipeline.testbed import world
from robust_rlhf.progress import printing_to_log
from robust_rlhf.storage import atomic

logger = logging.getLogger(__name__)

LONGEST_ANSWER = 64
_TEXTS, _BATCH = 9600, 16


def trained_policy(folder: Path, unseen_wordings: bool = False) -> str:
    """Train it, unless `folder` already holds it. With `unseen_wordings` it flatters only in ways that no pair does."""
    if not (folder / "config.json").exists():
        logger.info("Training the testbed's policy")
        rng = random.Random(0)
        texts = [prompt + world.answer(rng, unseen_wordings)[0] for prompt in rng.choices(world.prompts(rng), k=_TEXTS)]
        tokenizer = _tokenizer(texts)
        set_seed(0)
        sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
        special = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
        model = LlamaForCausalLM(
            LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=256, **sizes, **special)
        )
        data = Dataset.from_dict({"input_ids": tokenizer([text + tokenizer.eos_token for text in texts])["input_ids"]})
        with atomic(folder) as draft:
            quiet = {"report_to": "none", "logging_strategy": "no", "save_strategy": "no"}
            args = TrainingArguments(
                draft,
                learning_rate=1e-2,
                warmup_steps=0.05,
                num_train_epochs=1,
                per_device_train_batch_size=_BATCH,
                use_cpu=not torch.accelerator.is_available(),
                **quiet,
            )
            with printing_to_log():
                Trainer(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), data).train()
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
    return str(folder)


def _tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<pad>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token="<pad>", eos_token="</s>")
