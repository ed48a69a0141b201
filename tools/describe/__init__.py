"""Drafting what songs lack: their caption, tempo, key, language and lyrics."""
