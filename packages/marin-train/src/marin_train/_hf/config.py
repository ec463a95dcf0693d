"""Between a `ModelConfig` and the `config.json` of transformers' Llama and Qwen3."""

from collections.abc import Mapping
from typing import Any

from marin_train._errors import TrainError
from marin_train._model.config import ModelConfig
from marin_train._model.rope import Llama3Scaling, Rope

# Settings that change what a model computes, each with the only values that this decoder has.
_FIXED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama", "qwen3"),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "quantization_config": (None,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "llama3"),
}


def from_hf_config(hf: Mapping[str, Any]) -> ModelConfig:
    """A key that is left out has transformers' default. A setting that cannot be honoured is refused."""
    try:
        return _model_config(hf)
    except KeyError as error:
        raise TrainError(f"it has no {error}") from None
    except (TypeError, ZeroDivisionError) as error:
        raise TrainError(f"one of its values is of the wrong kind ({error})") from None


def _model_config(hf: Mapping[str, Any]) -> ModelConfig:
    # transformers 4 writes rope_scaling beside rope_theta, and 5 writes rope_parameters with the theta inside.
    rope = {"rope_theta": hf.get("rope_theta", 10_000.0), **(hf.get("rope_scaling") or hf.get("rope_parameters") or {})}
    rope.setdefault("rope_type", rope.get("type", "default"))
    for key, allowed in _FIXED.items():
        value = rope.get(key, hf.get(key))
        if value is not None and value not in allowed:
            raise TrainError(f"{key} is {value!r}, and marin-train supports only {' or '.join(map(repr, allowed))}")
    is_qwen = hf["model_type"] == "qwen3"
    scaling = None
    if rope["rope_type"] == "llama3":
        keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        scaling = Llama3Scaling(*(rope[key] for key in keys))
    return ModelConfig(
        vocab_size=hf["vocab_size"],
        hidden_dim=hf["hidden_size"],
        num_layers=hf["num_hidden_layers"],
        num_heads=hf["num_attention_heads"],
        head_dim=hf.get("head_dim") or (128 if is_qwen else hf["hidden_size"] // hf["num_attention_heads"]),
        mlp_dim=hf["intermediate_size"],
        num_kv_heads=hf.get("num_key_value_heads"),
        qk_norm=is_qwen,
        tie_embeddings=hf.get("tie_word_embeddings", False),
        norm_eps=hf.get("rms_norm_eps", 1e-6),
        rope=Rope(rope["rope_theta"], scaling),
        max_positions=hf.get("max_position_embeddings"),
    )


def to_hf_config(config: ModelConfig, dtype: str) -> dict[str, Any]:
    """A config that transformers 4 and 5 read alike: where they use different keys, it has both."""
    scaling = config.rope.scaling
    rope: dict[str, Any] = {"rope_type": "default"}
    if scaling is not None:
        rope = {
            "rope_type": "llama3",
            "factor": float(scaling.factor),
            "low_freq_factor": float(scaling.low_freq_factor),
            "high_freq_factor": float(scaling.high_freq_factor),
            "original_max_position_embeddings": scaling.original_length,
        }
    context = 4096 if scaling is None else round(scaling.factor * scaling.original_length)
    return {
        "architectures": ["Qwen3ForCausalLM" if config.qk_norm else "LlamaForCausalLM"],
        "model_type": "qwen3" if config.qk_norm else "llama",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_dim,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.mlp_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tie_embeddings,
        "max_position_embeddings": config.max_positions or context,
        "rope_theta": float(config.rope.theta),
        **({"rope_scaling": rope} if scaling else {}),
        "rope_parameters": {**rope, "rope_theta": float(config.rope.theta)},
        "torch_dtype": dtype,
        "dtype": dtype,
    }
