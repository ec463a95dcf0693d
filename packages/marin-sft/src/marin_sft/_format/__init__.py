"""The Delphi chat format, as text and markers. It knows no tokenizer and no file."""
