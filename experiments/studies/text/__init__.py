"""What is in the text? It is tokenized and counted, and scored text that is also trained on is left out."""
