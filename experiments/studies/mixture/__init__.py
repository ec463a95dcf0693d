"""Which mixture? Proxy runs in rounds that close in on the best weights, and runs that check them."""
