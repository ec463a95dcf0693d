"""A short trial of the devices and the store, before compute is spent on them."""
