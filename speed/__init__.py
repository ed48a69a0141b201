"""The same numbers in less time and memory. `engine.FastEngine` joins the parts."""
