"""From the files and layouts of other tools to messages in the OpenAI shape."""
