"""Run by test_transformers.py in an environment that has transformers. JSON in, JSON out."""

import json
import sys

from transformers import AutoTokenizer, GenerationConfig


def apply(folder, conversations):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    results = []
    for messages, tools in conversations:
        prompt = {"tools": tools, "add_generation_prompt": True, "enable_thinking": False, "return_dict": True}
        whole = tokenizer.apply_chat_template(
            messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
        )
        results.append(
            {
                "text": tokenizer.apply_chat_template(messages, tools=tools, tokenize=False),
                "ids": whole["input_ids"],
                "mask": whole["assistant_masks"],
                "prompt": tokenizer.apply_chat_template(messages, **prompt)["input_ids"],
            }
        )
    return {"size": len(tokenizer), "stop_ids": GenerationConfig.from_pretrained(folder).eos_token_id, "chats": results}


if __name__ == "__main__":
    folders, conversations = json.load(sys.stdin)
    json.dump([apply(folder, conversations) for folder in folders], sys.stdout)
