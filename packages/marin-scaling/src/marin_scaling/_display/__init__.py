"""An analysis as the command and the report show it."""
