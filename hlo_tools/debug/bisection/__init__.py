"""From a wrong result to the step of the compilation that caused it, and the instruction where it first shows.

The interpreter runs the module as it was after a step. So no backend takes part in checking a pass, and the passes may
have run on another machine.
"""
