"""The part of Pinfold that runs inside a sandbox. Standard library only."""
