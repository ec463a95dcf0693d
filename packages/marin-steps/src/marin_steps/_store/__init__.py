"""What lies under a prefix: records, manifests, leases and logs."""
