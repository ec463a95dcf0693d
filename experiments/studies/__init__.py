"""Each study turns settings and earlier results into rounds of runs, through the kit. None knows of another."""
