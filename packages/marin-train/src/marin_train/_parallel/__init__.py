"""Devices, hosts, and where each array lives on them."""
