"""The same training in less time and memory. `engine.FastEngine` joins the parts."""
