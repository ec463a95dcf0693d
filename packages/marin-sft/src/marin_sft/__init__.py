"""The Delphi chat format: exact chat tokens, loss masks and packing."""
