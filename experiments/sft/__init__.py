"""From a base model and conversations to a chat model that transformers loads."""
