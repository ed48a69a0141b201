"""Drafting what songs lack: their tempo, key, language and lyrics."""
