"""Model families that are known not to keep packed documents apart in plain isolated batches.

This guards only a loop that does not give its model. A model that is given is tried, whatever its family.
"""

import sys
from typing import Any

from ...corpus.info import TokenizerInfo

# As transformers names them. Their layers are recurrent or convolutional, take no positions, or need one flat row.
_NAMES = """
    axk2 bailing_hybrid bamba bart big_bird bigbird_pegasus blenderbot blenderbot-small bloom cpmant deepseek_v32
    deepseek_v4 falcon_h1 falcon_mamba glm_moe_dsa granitemoehybrid hy_v4 inkling2_loop_text inkling2_text
    inkling_text jamba kimi_linear lara_mini lfm2 lfm2_moe lfm3 mamba mamba2 marian mbart megatron-bert minimax
    mpt mvp nemotron_h olmo_hybrid openai-gpt pegasus plbart prophetnet qwen3_5_moe_text qwen3_5_text qwen3_next
    qwen4_exp_text qwen4_moe_text qwen4_text recurrent_gemma reformer rembert roformer rwkv trocr xlm xlnet xlstm
    zamba zamba2
"""
UNSAFE_FAMILIES = frozenset(_NAMES.split())
# These leak in some releases of transformers before that one.
_MENDED_FAMILIES, _MENDED_IN = frozenset(("falcon", "gpt_oss", "opt")), (5, 27)


def _is_unsafe(model_type: str | None) -> bool:
    if model_type in _MENDED_FAMILIES and (transformers := sys.modules.get("transformers")):
        return tuple(map(int, transformers.__version__.split(".")[:2])) < _MENDED_IN
    return model_type in UNSAFE_FAMILIES


def check_family(tokenizer: TokenizerInfo | None) -> None:
    """Refuse packed rows for a tokenizer that came with a model of such a family."""
    if tokenizer and _is_unsafe(tokenizer.model_type):
        raise ValueError(
            f"The tokenizer {tokenizer.name} came with a {tokenizer.model_type} model, in which the documents of a"
            " packed row may see each other. Give your model to a Loader, as model=, or use lm_dataloader's Trainer:"
            " they try it, and choose a layout. Or give each document its own row, with mode='pad'."
        )


def check_not_masked(model: Any) -> None:
    """Refuse causal rows for a masked model of transformers, however it is wrapped."""
    for module in model.modules() if hasattr(model, "modules") else ():
        if (name := type(module).__name__).endswith("ForMaskedLM"):
            raise ValueError(
                f"{name} does not predict the next token, so these rows would teach it to copy its input. Give the"
                " dataset transform=MaskedLM(), or use a causal language model."
            )
