"""What a ladder leaves for people: a page, a figure and a table of its runs."""
