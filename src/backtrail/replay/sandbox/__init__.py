"""Has the operating system keep a replayed agent from changing anything outside itself.

It is built against the side effects of ordinary programs, whichever driver they use. It does not hide files
from the agent, and is not meant for hostile code.
"""
