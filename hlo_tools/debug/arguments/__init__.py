"""The values that a module is run on: fake ones that suit their uses, and real ones from files."""
