"""The architectures that our tests compare with the library's own results. Others are tested when they are used."""

from typing import Any

# In these, tokens meet only in attention and know their place only from `position_ids`.
DECODERS = frozenset(
    "cohere gemma gemma3_text glm4 gpt2 gpt_neox granite llama mistral mixtral olmo olmo2 phi phi3 qwen2 qwen3 "
    "qwen3_moe smollm3 starcoder2".split()
)
ENCODERS = frozenset(("bert", "electra", "roberta", "xlm-roberta"))


def backbone_of(model: Any) -> Any:
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model


def is_encoder(model: Any) -> bool:
    """Whether it is built as BERT is: embeddings that hold the positions, and then a stack of layers."""
    return all(hasattr(backbone_of(model), part) for part in ("embeddings", "encoder"))


def looks_ahead(model: Any) -> bool:
    config = model.config.get_text_config()
    return not getattr(config, "is_causal", True) or bool(getattr(config, "use_bidirectional_attention", False))


def has_plain_adapters(model: Any) -> bool:
    """Whether every adapter treats each token alike, whatever stands before it."""
    adapters = getattr(model, "peft_config", {}).values()
    return all(one.peft_type == "LORA" and not getattr(one, "alora_invocation_tokens", None) for one in adapters)


def shares_prefixes(model: Any, width: int = 0) -> bool:
    """Whether rows of up to `width` tokens may go on from one KV cache of their common start."""
    config = model.config
    return (
        config.model_type in DECODERS
        and type(backbone_of(model)).__module__.startswith("transformers.")
        and config._attn_implementation == "sdpa"
        and has_plain_adapters(model)
        and not looks_ahead(model)
        and not getattr(config, "output_router_logits", False)
        and width <= (getattr(config, "sliding_window", None) or width)
    )
