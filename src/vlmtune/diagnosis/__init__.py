"""From a failed PyTorch run to the line at fault.

`evidence/` records what happens as the program runs, and `kinds/` reads that record after a failure.
Those two need torch; the modules beside this one need only the standard library until a watch starts.
The package imports nothing else and is written for Python 3.9, so that it runs in old environments.
"""
