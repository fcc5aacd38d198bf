"""How the debugging tools run a module: on one device or several, and on the interpreter with its values observed."""
