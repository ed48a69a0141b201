"""Everything that is not training. The trainer works without this folder."""
