"""Delphi's own recipe and suite."""
