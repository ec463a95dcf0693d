"""Encoding beside transformers' apply_chat_template with assistant masks, and the padding that packing leaves.

    TRANSFORMERS_PYTHON=/path/to/python python benchmarks/chat.py

Both sides get the same prepared tokenizer and conversations, one thread, and the newest `tokenizers` that they support.
The conversations are made of the docstrings and source code of Python's standard library.
"""

import argparse
import ast
import hashlib
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers

WARM_UP = 20
SIDES = {"ours": "marin-sft", "single": "transformers, one by one", "batched": "transformers, batched"}


def documented_functions():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        lines = path.read_text(encoding="utf-8").split("\n")
        for node in ast.walk(ast.parse("\n".join(lines))):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                yield f"{path.stem}.{node.name}", docstring, "\n".join(lines[node.body[0].end_lineno : node.end_lineno])


def make_conversations(count, special_tokens):
    # The sides differ on purpose where text quotes a special token, such as SmolLM2's <filename>.
    functions = [texts for texts in documented_functions() if not any(t in "".join(texts) for t in special_tokens)]
    draw = random.Random(0)
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "source", "description": "Get code", "parameters": schema}}]
    for _ in range(count):
        uses_tools, messages = draw.random() < 0.3, []
        for name, docstring, code in draw.sample(functions, draw.randint(1, 4)):
            messages.append({"role": "user", "content": f"What does {name} do?"})
            if uses_tools:
                call = {"type": "function", "function": {"name": "source", "arguments": {"name": name}}}
                messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
                messages.append({"role": "tool", "content": code})
            reasoning = "" if uses_tools or draw.random() < 0.5 else code
            messages.append({"role": "assistant", "content": docstring, "reasoning_content": reasoning})
        yield messages, tools if uses_tools else None


def load_side(side, folder):
    """A function from conversations to pairs of ids and masks."""
    if side == "ours":
        from marin_sft import ChatEncoder

        encoder = ChatEncoder(folder)
        return lambda chats: [(e.tokens, e.loss_weight) for e in (encoder.encode(*chat) for chat in chats)]

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, model_max_length=10**9)

    def apply(messages, tools):
        result = tokenizer.apply_chat_template(messages, tools, return_dict=True, return_assistant_tokens_mask=True)
        return result["input_ids"], result["assistant_masks"]

    def batched(chats):
        # A batch shares its tools.
        results = {}
        for tools in {json.dumps(tools) for _, tools in chats}:
            indices = [index for index, chat in enumerate(chats) if json.dumps(chat[1]) == tools]
            ids, masks = apply([chats[index][0] for index in indices], json.loads(tools))
            results |= dict(zip(indices, zip(ids, masks, strict=True), strict=True))
        return [results[index] for index in range(len(chats))]

    return batched if side == "batched" else lambda chats: [apply(*chat) for chat in chats]


def time_side(side, folder):
    chats = json.loads((folder / "chats.json").read_text())
    encode = load_side(side, folder)
    encode(chats[:WARM_UP])
    start = time.process_time()
    results = encode(chats[WARM_UP:])
    seconds = time.process_time() - start
    digest = hashlib.sha256(b"".join(np.array(result, np.int64).tobytes() for result in results)).hexdigest()
    lengths = [len(ids) for ids, _ in results]
    return {"seconds": seconds, "lengths": lengths, "digest": digest, "tokenizers": tokenizers.__version__}


def run_side(side, folder):
    python = sys.executable if side == "ours" else os.environ["TRANSFORMERS_PYTHON"]
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    return json.loads(subprocess.check_output([python, __file__, "--side", side, str(folder)], env=environment))


def compare_encoding(source, count):
    from marin_sft import prepare_tokenizer

    with tempfile.TemporaryDirectory() as folder:
        prepare_tokenizer(source, folder)
        added = json.loads(Path(folder, "tokenizer.json").read_bytes())["added_tokens"]
        chats = make_conversations(count + WARM_UP, [token["content"] for token in added if token["special"]])
        Path(folder, "chats.json").write_text(json.dumps(list(chats)))
        results = {side: run_side(side, folder) for side in SIDES}
    if len({result["digest"] for result in results.values()}) > 1:
        sys.exit("The sides gave different ids or masks.")
    lengths = results["ours"]["lengths"]
    print(f"{count:,} conversations, {sum(lengths):,} tokens of {source}; all sides gave the same ids and masks")
    for side, result in results.items():
        rate = sum(lengths) / result["seconds"]
        print(f"  {SIDES[side]:<26} tokenizers {result['tokenizers']:<8} {rate:>12,.0f} tokens per CPU-second")
    ratio = min(results["single"]["seconds"], results["batched"]["seconds"]) / results["ours"]["seconds"]
    print(f"  {ratio:.1f} times the faster way with transformers (target: at least 3)")
    return lengths


def measure_packing(lengths, count=50_000):
    from marin_sft import Example, pack

    blanks = {length: Example(np.ones(length, np.int32), np.ones(length, np.float32)) for length in lengths}
    examples = [blanks[length] for length in random.Random(0).choices(lengths, k=count)]
    print(f"Packing {count:,} conversations with lengths drawn from those")
    for seq_len in (1024, 4096, 32768):
        start = time.process_time()
        rows = pack(examples, seq_len)
        print(
            f"  rows of {seq_len:>6,}: {rows.padding:.2%} padding (target: at most 2%), "
            f"{rows.dropped:,} dropped, {time.process_time() - start:.1f} CPU-seconds"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=2000)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(time_side(arguments.side, Path(arguments.tokenizer))))
    elif "TRANSFORMERS_PYTHON" not in os.environ:
        parser.error("set TRANSFORMERS_PYTHON to a Python that has transformers")
    else:
        measure_packing(compare_encoding(arguments.tokenizer, arguments.conversations))
