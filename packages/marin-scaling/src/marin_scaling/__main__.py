from marin_scaling._cli import main

main(prog_name="marin-scaling")
