"""Delphi's recipe, "completed AdamH", for the Llama 3 vocabulary."""

from marin_scaling import CompletedAdamH

SEQ_LEN = 4096
completed_adamh_heuristic = CompletedAdamH()
