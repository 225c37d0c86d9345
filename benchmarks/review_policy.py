"""A two-layer language model of the sentences in IMDb reviews, small enough to train by GRPO dozens of times."""

import pandas as pd
import transformers
from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer

from robust_rlhf.io.storage import atomic

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def review_policy(data, folder):
    """The model and its tokenizer. It is trained once, and kept in `folder`."""
    if not (folder / "config.json").exists():
        with atomic(folder) as draft:
            train(pd.read_csv(data / "imdb_counterfactual/train_paired.tsv.gz", sep="\t")["Text"], draft)
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def train(reviews, folder):
    sentences = reviews.str.replace("<br />", " ").str.split(r"(?<=[.!?])\s+").explode().drop_duplicates()
    sentences = sentences[sentences.str.len().between(20, 140)]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(sentences, vocab_size=2000, special_tokens=["<pad>", "</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token="<pad>", eos_token="</s>")
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1, bos_token_id=None, tie_word_embeddings=True, **SIZES
    )
    args = transformers.TrainingArguments(
        folder, learning_rate=8e-3, warmup_steps=0.05, num_train_epochs=2, per_device_train_batch_size=32,
        use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    rows = Dataset.from_dict({"input_ids": tokenizer(list(sentences + tokenizer.eos_token))["input_ids"]})
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    model = transformers.LlamaForCausalLM(config)
    transformers.Trainer(model, args, collator, rows).train()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
