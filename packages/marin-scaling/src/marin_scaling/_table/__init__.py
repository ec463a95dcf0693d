"""Reading a table of runs from any trainer."""
