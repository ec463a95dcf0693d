"""Models in and out of the layout that Hugging Face's transformers uses."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from marin_train._errors import TrainError
from marin_train._hf.config import from_hf_config, to_hf_config
from marin_train._hf.folder import HfFolder, open_folder
from marin_train._model.transformer import Transformer, build_model
from marin_train._storage import Location, filesystem

_TOP_LEVEL = {"embedding": "model.embed_tokens.weight", "final_norm": "model.norm.weight", "head": "lm_head.weight"}
# Ours are stacked over layers, and their matrices are the transposes of these.
_PER_LAYER = {
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "query": "model.layers.{}.self_attn.q_proj.weight",
    "key": "model.layers.{}.self_attn.k_proj.weight",
    "value": "model.layers.{}.self_attn.v_proj.weight",
    "query_norm": "model.layers.{}.self_attn.q_norm.weight",
    "key_norm": "model.layers.{}.self_attn.k_norm.weight",
    "output": "model.layers.{}.self_attn.o_proj.weight",
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
}
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ANY_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_END_OF_TURN = ("<|eot_id|>", "<|im_end|>")


def load_hf(source: Location, *, dtype: str = "float32") -> Transformer:
    """A Llama or Qwen3 model from a folder, an fsspec URL, or a Hub name with an optional `@revision`."""
    wanted = _float_dtype(dtype)
    with open_folder(source) as folder, ExitStack() as opened:
        folder.require("config.json")
        described = folder.json("config.json")
        try:
            config = from_hf_config(described)
        except TrainError as error:
            raise TrainError(f"Cannot use config.json of {folder.name}: {str(error).rstrip('.')}.") from None
        unread = _open_tensors(folder, opened)

        def take(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
            if name not in unread:
                raise TrainError(f'{folder.name} lacks the tensor "{name}", which its config.json calls for.')
            tensor: NDArray[Any] = unread.pop(name).get_tensor(name)
            if tensor.shape != shape or not jnp.issubdtype(tensor.dtype, jnp.floating):
                raise TrainError(
                    f'"{name}" in {folder.name} is {tensor.dtype} {tensor.shape}; its config implies float {shape}.'
                )
            return tensor.astype(wanted, copy=False)

        def weight(field: str, shape: tuple[int, ...]) -> jax.Array:
            if field in _PER_LAYER:
                layers = [take(_PER_LAYER[field].format(layer), shape[:0:-1]).T for layer in range(shape[0])]
                return jax.device_put(np.stack(layers))  # type: ignore[no-any-return]
            names = [_TOP_LEVEL[field]]
            if field == "embedding" and config.tie_embeddings:  # A tied table is stored under either name, or both.
                names = [name for name in (*names, _TOP_LEVEL["head"]) if name in unread] or names
            tensor, *copies = (take(name, shape) for name in names)
            if copies and not np.array_equal(tensor, copies[0]):
                raise TrainError(f"{folder.name} sets tie_word_embeddings, yet its head and embedding differ.")
            return jax.device_put(tensor)  # type: ignore[no-any-return]

        model = build_model(config, weight)
        if unused := sorted(name for name in unread if not name.endswith("rotary_emb.inv_freq")):
            raise TrainError(f'{folder.name} has tensors that its config.json has no place for, such as "{unused[0]}".')
        return model


def save_hf(
    model: Transformer,
    folder: Location,
    *,
    tokenizer: Location | None = None,
    stop_ids: Iterable[int] = (),
    dtype: str | None = None,
    max_shard_bytes: int = 2**31,
) -> None:
    """Writes a folder, local or at an fsspec URL, that transformers 4 and 5 load. It replaces an earlier export.

    Args:
        tokenizer: A folder, URL or Hub name whose tokenizer and chat template go with the model. Its end-of-text
            and end-of-turn tokens become stop ids. By default it is the one already in `folder`, if any.
        stop_ids: Further ids at which generation stops.
        dtype: Of the stored weights; by default the model's.
        max_shard_bytes: The most that one file holds, unless a single tensor is larger.
    """
    stored = _float_dtype(dtype or model.embedding.dtype.name)
    if not model.embedding.is_fully_addressable:
        raise TrainError("This model is spread over several hosts. Export load_model(output_path) on one of them.")
    fs, path = filesystem(folder)
    present = {entry.rpartition("/")[2] for entry in fs.ls(path, detail=False)} if fs.exists(path) else set()
    if tokenizer is None and "tokenizer.json" in present:
        tokenizer = folder
    vocab_size = model.config.vocab_size
    files, special = _tokenizer_files(tokenizer, vocab_size) if tokenizer is not None else ({}, {})
    stops = list(dict.fromkeys([*special.get("eos_token_id", []), *map(int, stop_ids)]))
    if outside := [stop for stop in stops if not 0 <= stop < vocab_size]:
        raise TrainError(f"The stop id {outside[0]} is outside the model's vocabulary of {vocab_size}.")
    # Left out, these would take Llama 2's ids in transformers.
    special = {"bos_token_id": None, "pad_token_id": None, **special, "eos_token_id": stops or None}

    fs.makedirs(path, exist_ok=True)
    # config.json goes first and comes back last, so that half an export never loads.
    replaced = {"config.json", *(_TOKENIZER_FILES - files.keys() if files else ())}
    for name in sorted(name for name in present if name in replaced or _ANY_WEIGHTS.fullmatch(name)):
        fs.rm_file(f"{path}/{name}")
    for name, content in _weight_files(model, stored, max_shard_bytes):
        fs.pipe_file(f"{path}/{name}", content)
    files["generation_config.json"] = _json({key: value for key, value in special.items() if value is not None})
    files["config.json"] = _json(to_hf_config(model.config, stored.name) | special)
    for name, content in files.items():
        fs.pipe_file(f"{path}/{name}", content)


def _open_tensors(folder: HfFolder, opened: ExitStack) -> dict[str, Any]:
    """Each tensor's name, with the open file that holds it."""
    shards = [_WEIGHTS] if folder.find(_WEIGHTS) else sorted(set(folder.json(_INDEX).get("weight_map", {}).values()))
    if not shards:
        raise TrainError(f"{folder.name} has neither {_WEIGHTS} nor {_INDEX}. Pickled .bin weights are not read.")
    tensors: dict[str, Any] = {}
    for shard in shards:
        if "/" in shard or "\\" in shard:
            raise TrainError(f"{_INDEX} of {folder.name} names a file outside its folder: {shard}")
        try:
            file = opened.enter_context(safe_open(folder.require(shard), framework="numpy"))
        except SafetensorError as error:
            raise TrainError(f"{shard} of {folder.name} is cut short, or is not safetensors: {error}") from None
        tensors |= dict.fromkeys(file.keys(), file)
    return tensors


def _weight_files(model: Transformer, dtype: np.dtype[Any], max_bytes: int) -> Iterator[tuple[str, bytes]]:
    tensors = {
        name: np.asarray(getattr(model, field))
        for field, name in _TOP_LEVEL.items()
        if getattr(model, field) is not None
    }
    for field in dataclasses.fields(model.layers):
        if (stacked := getattr(model.layers, field.name)) is not None:
            tensors |= {_PER_LAYER[field.name].format(i): layer.T for i, layer in enumerate(np.asarray(stacked))}
    shards: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if (size := tensor.size * dtype.itemsize) > room:
            shards.append([])
            room = max_bytes
        shards[-1].append(name)
        room -= size
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        filename = _WEIGHTS if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        weight_map |= dict.fromkeys(names, filename)
        shard = {name: np.ascontiguousarray(tensors[name], dtype) for name in names}
        yield filename, safetensors.numpy.save(shard, metadata={"format": "pt"})
    if len(shards) > 1:
        total = model.config.parameter_count * dtype.itemsize
        yield _INDEX, _json({"metadata": {"total_size": total}, "weight_map": weight_map})


def _tokenizer_files(source: Location, vocab_size: int) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The files to ship, and the special ids under the names that transformers gives them."""
    with open_folder(source) as folder:
        folder.require("tokenizer.json")
        files = {name: path.read_bytes() for name in _TOKENIZER_FILES if (path := folder.find(name))}
        tokenizer, generation = folder.json("tokenizer.json"), folder.json("generation_config.json")
        settings = folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")
    vocab = tokenizer.get("model", {}).get("vocab", {})
    ids = vocab if isinstance(vocab, dict) else {piece: i for i, (piece, _) in enumerate(vocab)}
    ids |= {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
    if (needed := max(ids.values(), default=0) + 1) > vocab_size:
        raise TrainError(
            f"The tokenizer {folder.name} has {needed} ids and the model has {vocab_size}. "
            "Use the tokenizer that the model was trained with, or call grow_vocabulary first."
        )

    def id_of(role: str) -> int | None:
        token = settings.get(role)
        return ids.get(token["content"] if isinstance(token, dict) else token)

    template = files.get("chat_template.jinja", b"").decode() or str(settings.get("chat_template", ""))
    declared = generation.get("eos_token_id")
    stops = [
        id_of("eos_token"),
        *(declared if isinstance(declared, list) else [declared]),
        *(ids.get(marker) for marker in _END_OF_TURN if marker in template),
    ]
    special = {"bos_token_id": id_of("bos_token"), "pad_token_id": id_of("pad_token")}
    return files, {**special, "eos_token_id": [stop for stop in stops if stop is not None]}


def _float_dtype(name: str) -> np.dtype[Any]:
    if name not in ("float32", "bfloat16", "float16"):
        raise TrainError(f'dtype must be "float32", "bfloat16" or "float16", not {name!r}.')
    return np.dtype(name)


def _json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
