"""The files of a cache, and reading a finished one."""
